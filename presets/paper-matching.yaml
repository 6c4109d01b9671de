# Vinyals et al. 2016. Only the learned temperature is not in the paper: with
# logits limited to [-1, 1], training stalls far below the published accuracy (docs/results.md).
data: {size: 28, fit: stretch, mirrors: false}
model: {method: matching, encoder: conv4, temperature: true}
train:
  episodes: 3000
  way: 20
  query: 5
  related: 1
  take_turns: false
  augment: false
  optimizer: adam
  halve_every: 2000
zero_shot: {datasets: []}
