# Edit here, or try a value with `dvc exp run -S model.distance=cosine`.
# `auto` is resolved from the data and the model; docs/parameters.md gives each rule.

seed: 0 # training only: the split and the episodes have separate seeds

data:
  source: sources/omniglot.yaml # a file in sources/, or your image directory, label table or .npz arrays
  unlabeled: "" # a directory of unlabeled images that the classifier also learns from, in a split by image
  nested: false # true treats each subdirectory of a class directory as a separate class
  groups: auto # images that cross-validation keeps in one fold: auto, none, or a column of the label table
  kind: auto # drawings (dark ink, read as grayscale) or photos
  size: auto # side length in pixels: 32 for drawings, and the encoder's input size for photos
  fit: auto # ink (center and scale the ink), stretch, or centre (center crop)
  antialias: true # false uses nearest-neighbor resampling
  rotations: auto # add 90-degree rotations as extra training classes
  mirrors: auto # add reflections as extra training classes
  split: auto # images (evaluate a classifier of your classes) or classes (evaluate a method on unseen classes)
  split_seed: 0 # for data without a predefined split

episodes:
  seed: 0 # for the validation episodes
  validation: 500 # number of episodes for model selection and calibration

model:
  method: auto # prototypical (for drawings), ridge (for photos), matching, relation, siamese, baseline, anil or tim
  distance: auto # euclidean or cosine; auto is the method's default
  temperature: true # learn a scale factor for the distance
  encoder: auto # equivariant, equivariant_wide, resnet, resnet_wide, resnet12, resnet12_full, conv4, conv4_maps, pixels; photos, dinov2, anomaly (defects), a timm or open_clip name or directory
  frozen: auto # false fine-tunes a pretrained encoder
  all_views: false # test-time augmentation: average the scores over the rotations and reflections used in training
  names: true # ridge, in a split by image: use the class names as a text prior if that improves accuracy
  fce: false # matching: full context embeddings
  margin: 1.0 # siamese: the margin of the contrastive loss
  options: {} # method-specific options; see docs/methods.md

train:
  start_from: false # or initial weights: a model directory, or a safetensors file of the encoder
  episodes: auto
  way: auto # classes per episode
  shot: 1 # support images per class
  query: auto # query images per class
  related: 8 # classes sampled together from one group, such as an alphabet; 1 samples them independently
  take_turns: true # rotate the support set, so that every image of an episode is both support and query
  augment: true
  spliced: 0.0 # fraction of an episode's classes that are synthesized from halves of two real classes
  optimizer: auto # muon, adam or sgd
  lr: auto
  momentum: 0.9 # for Adam, beta1
  weight_decay: auto # 0.02 for muon, 0 for adam, 0.0005 for sgd
  schedule: auto # linear or cosine (both with warmup), constant, or step
  halve_every: 0 # episodes between halvings of lr; a positive value selects the step schedule
  pretrain_steps: 0 # steps of classification over all training classes, before the episodes
  pretrain_lr: auto
  clip: false # or the maximum gradient norm
  validations: 5 # number of validation passes during training
  include_validation: false # also train on the validation classes, and keep the final weights
  device: auto # cpu, cuda or mps
  precision: auto # float32 or bfloat16

evaluate:
  ways: auto # a list; auto is [5, 20], limited by the data
  shots: auto # a list; auto is [1, 5], limited by the data
  query: auto # query images per class; auto is 15, limited by the data
  episodes: 1000
  seed: 0 # for the test episodes or the cross-validation folds
  also_on: [] # additional test datasets, each specified like data.source

predict: # in a split by image, results/model stores these thresholds, and a rejected image gets an empty label
  unknown: 0.0 # the target false-rejection rate of open-set rejection, such as 0.05; 0 is off
  target_precision: 0.0 # the fraction of labeled predictions that must be correct, such as 0.95; 0 is off

cub:
  archive: https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz?download=1 # URL or path
  crop_to_box: true

zero_shot:
  datasets: [cub] # [] disables the zero-shot stages; [own] runs them on data.source
  attributes: sources/cub.yaml # or a CSV table: for `own` if that is listed, otherwise for CUB
  method: ridge # ridge or prototypical
  names: false # or `photos` or an open_clip model: a second encoder, which also embeds the class names
  encoder: vit_small_patch14_dinov2.lvd142m # a timm name or directory, googlenet, or pixels
  size: auto # like data.size
  ten_crops: false # ten crops per training image, as in Snell et al. 2017
