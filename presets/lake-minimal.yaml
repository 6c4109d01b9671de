# Lake's 20 runs after only five alphabets; the other split is sources/omniglot-small2.yaml.
# The model overfits so few characters, and spliced classes reduce that.
data: {source: sources/omniglot-small1.yaml}
train: {episodes: 1500, spliced: 0.5, include_validation: true}
zero_shot: {datasets: []}
