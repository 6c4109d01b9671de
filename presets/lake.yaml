# Lake's 20 within-alphabet runs, after training on the background alphabets alone.
data: {source: sources/omniglot-lake.yaml}
zero_shot: {datasets: []}
