# Lake's 20 runs after only five alphabets: minimal split 1 of Lake, Salakhutdinov and Tenenbaum 2019.
title: Omniglot, Lake's runs after minimal split 1
reader: omniglot
kind: drawings
rotations: true
archives:
  - url: https://raw.githubusercontent.com/brendenlake/omniglot/master/python/images_background_small1.zip
    checksum: md5:e704a628b5459e08445c13499850abc4
  - url: https://raw.githubusercontent.com/brendenlake/omniglot/master/python/one-shot-classification/all_runs.zip
    checksum: md5:e8996daecdf12afeeb4a53a179f06b19
few_shot_split: lake
splits:
  lake:
    val: [Greek] # one of the five
    test: [runs]
