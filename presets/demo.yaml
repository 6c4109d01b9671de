# Generated characters, with no download: the whole pipeline in about a minute.
data: {source: sources/generated.yaml}
episodes: {validation: 200}
train: {episodes: 150, validations: 3}
evaluate: {episodes: 300}
zero_shot: {datasets: [generated], attributes: sources/generated.yaml, encoder: pixels, size: 20}
