# Chen et al. 2021: classification pretraining, then episodes with cosine similarity and a learned scale.
# The encoder and the schedule are sized for a CPU; docs/methods.md gives the paper's.
data: {rotations: false, mirrors: false}
model: {method: prototypical, distance: cosine, encoder: resnet}
train:
  pretrain_steps: 1000
  pretrain_lr: 0.1
  episodes: 200
  lr: 0.001
  way: 8
  query: 15
  related: 1
  take_turns: false
  optimizer: sgd
  weight_decay: 0.0005
  schedule: cosine
zero_shot: {datasets: []}
