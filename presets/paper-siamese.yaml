# The contrastive loss of Hadsell et al. 2006 on the four-block encoder. The margin matches
# the initial distance between embeddings, which is about 8.
data: {size: 28, fit: stretch, mirrors: false}
model: {method: siamese, encoder: conv4, temperature: false, margin: 8.0}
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
