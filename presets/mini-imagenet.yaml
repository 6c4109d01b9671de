# Snell et al. 2017, the 1-shot configuration (for 5 shots: train.way 20, train.shot 5). Not measured here.
# data.source is your directory with train.csv, val.csv, test.csv and the images.
data: {source: mini-imagenet, kind: photos, split: classes, size: 84, fit: stretch}
model: {method: prototypical, encoder: conv4, temperature: false}
train:
  episodes: 20000
  way: 30
  query: 15
  related: 1
  take_turns: false
  augment: false
  optimizer: adam
  halve_every: 2000
  validations: 40
evaluate: {ways: [5], episodes: 600}
zero_shot: {datasets: []}
