# inputs -> download -> preprocess -> episodes -> train -> evaluate -> report
# inputs -> features -> zero_shot -------------------------------------^
#
# `deps` lists a stage's data, then its code. A stage fails if it imports project code that is not listed,
# except for pipeline/project, pipeline/reporting and pipeline/tracking, which do not affect results.
# `episodes`, `train` and `zero_shot` read only earlier stages' outputs, so they omit the dataset readers.

stages:
  inputs:
    desc: Validate params.yaml, and hash the files that it refers to
    cmd: python -m stages.inputs
    always_changed: true
    outs: [{data/fewshot_inputs: {persist: true}}]

  download:
    cmd: python -m stages.download
    deps: [data/fewshot_inputs/archives.json,
      stages/download.py, stages/__init__.py, pipeline/data, pipeline/core]
    outs: [data/fewshot_downloads]

  preprocess:
    cmd: python -m stages.preprocess
    params: [data, cub.crop_to_box]
    deps: [data/fewshot_inputs/images.json, data/fewshot_downloads,
      stages/preprocess.py, stages/__init__.py, pipeline/data, pipeline/core]
    outs: [data/prepared]

  episodes:
    cmd: python -m stages.episodes
    params: [episodes, evaluate]
    deps: [data/prepared/val, data/prepared/test,
      stages/episodes.py, stages/__init__.py, pipeline/evaluation,
      pipeline/data/config.py, pipeline/data/split.py, pipeline/data/episodes.py,
      pipeline/data/images, pipeline/data/drawings, pipeline/core]
    outs: [data/episodes]

  train:
    cmd: python -m stages.train
    params: [seed, model, train, predict]
    deps: [data/prepared/train, data/prepared/val, data/episodes/val.safetensors, data/fewshot_inputs/encoder.json,
      stages/train.py, stages/__init__.py, stages/provenance.py,
      pipeline/training, pipeline/model, pipeline/methods, pipeline/encoders,
      pipeline/data/config.py, pipeline/data/split.py, pipeline/data/episodes.py, pipeline/data/labeled_images.py,
      pipeline/data/images, pipeline/data/drawings, pipeline/core]
    outs: [results/model, results/train]

  evaluate:
    cmd: python -m stages.evaluate
    params: [train.device, evaluate, cub.crop_to_box]
    deps: [results/model, results/train, data/prepared, data/episodes/test.safetensors, data/fewshot_inputs/also_on.json,
      stages/evaluate.py, stages/__init__.py, stages/provenance.py, pipeline/training,
      pipeline/evaluation, pipeline/model, pipeline/methods, pipeline/encoders, pipeline/data, pipeline/core]
    outs: [results/evaluate/metrics.json, results/evaluate/episodes.json,
      results/evaluate/mistakes.json, results/evaluate/verification.json, results/evaluate/run.json]
    metrics: [results/evaluate/accuracy.json]

  features:
    foreach: ${zero_shot.datasets}
    do:
      cmd: python -m stages.features ${item}
      params: [zero_shot.encoder, zero_shot.names, zero_shot.size, zero_shot.ten_crops, cub.crop_to_box]
      deps: ["data/fewshot_inputs/${item}.json",
        stages/features.py, stages/__init__.py,
        pipeline/zero_shot/config.py, pipeline/encoders, pipeline/data, pipeline/core]
      outs: ["data/features/${item}"]

  zero_shot:
    foreach: ${zero_shot.datasets}
    do:
      cmd: python -m stages.zero_shot ${item}
      params: [seed, zero_shot.method]
      deps: ["data/features/${item}", "data/fewshot_inputs/${item}.json",
        "data/fewshot_inputs/${item}_attributes.json", "data/fewshot_inputs/${item}_attribute_table.json",
        stages/zero_shot.py, stages/__init__.py, stages/provenance.py,
        pipeline/zero_shot, pipeline/model, pipeline/methods, pipeline/encoders,
        pipeline/data/config.py, pipeline/data/split.py, pipeline/data/episodes.py, pipeline/data/labeled_images.py,
        pipeline/data/images, pipeline/data/drawings, pipeline/core]
      outs: ["results/zero_shot/${item}"]
      metrics: ["results/zero_shot/${item}.json"]

  report:
    cmd: python -m stages.report
    params: [zero_shot.datasets]
    deps: [results/train, results/evaluate, results/zero_shot, data/prepared,
      stages/report.py, stages/__init__.py, pipeline/reporting, pipeline/evaluation,
      pipeline/model/config.py, pipeline/training/config.py, pipeline/zero_shot/config.py, pipeline/data, pipeline/core]
    outs: [results/report]

artifacts:
  model:
    path: results/model
    type: model
    desc: The trained few-shot model, for `fewshot predict --model`

metrics: [results/train/validation.json]

plots:
  - Training loss:
      x: episode
      y: {results/train/loss.json: loss}
  - Validation accuracy:
      x: episode
      y: {results/train/val_accuracy.json: val_accuracy}
