# Sung et al. 2018. The paper runs up to a million episodes.
data: {size: 28, fit: stretch, mirrors: false}
model: {method: relation, encoder: conv4_maps, temperature: false}
train:
  episodes: 3000
  way: 20
  query: 10
  related: 1
  take_turns: false
  augment: false
  optimizer: adam
  halve_every: 100000
  clip: 0.5
zero_shot: {datasets: []}
