# Lake's 20 runs after only five alphabets: minimal split 2 of Lake, Salakhutdinov and Tenenbaum 2019.
title: Omniglot, Lake's runs after minimal split 2
reader: omniglot
kind: drawings
rotations: true
archives:
  - url: https://raw.githubusercontent.com/brendenlake/omniglot/master/python/images_background_small2.zip
    checksum: md5:b75a71a51d3b13f821f212756fe481fd
  - url: https://raw.githubusercontent.com/brendenlake/omniglot/master/python/one-shot-classification/all_runs.zip
    checksum: md5:e8996daecdf12afeeb4a53a179f06b19
few_shot_split: lake
splits:
  lake:
    val: [Greek] # one of the five
    test: [runs]
