#!/usr/bin/env bash
# Compare cosine and Euclidean distance with 24 short DVC experiments on Omniglot, in a new project:
#   benchmarks/study.sh PROJECT_DIRECTORY
set -euo pipefail

fewshot init "${1:?usage: study.sh PROJECT_DIRECTORY}"
cd "$1"
short_run=(-S train.shot=5 -S train.way=12 -S train.episodes=250 -S train.validations=1
  -S episodes.validation=50 -S 'evaluate.ways=[20]' -S 'evaluate.shots=[5]')
names=()
for method in prototypical matching; do
  for temperature in true false; do
    for distance in euclidean cosine; do
      for seed in 0 1 2; do
        name=${method:0:1}${distance:0:1}${temperature:0:1}$seed
        names+=("$name")
        dvc exp run -n "$name" "${short_run[@]}" -S seed=$seed -S model.method=$method \
          -S model.distance=$distance -S model.temperature=$temperature evaluate
      done
    done
  done
done
fewshot compare "${names[@]}"
