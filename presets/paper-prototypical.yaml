# Snell et al. 2017. The paper runs 20,000 episodes or more.
data: {size: 28, fit: stretch, mirrors: false}
model: {method: prototypical, encoder: conv4, temperature: false}
train:
  episodes: 4000
  way: 60
  query: 5
  related: 1
  take_turns: false
  augment: false
  optimizer: adam
  halve_every: 2000
  include_validation: true
zero_shot: {datasets: []}
