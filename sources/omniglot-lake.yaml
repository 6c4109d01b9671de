# Lake's benchmark: 20 fixed runs, each 20-way 1-shot within one alphabet. The runs come from the
# evaluation alphabets, whose archive is left out here, so that training cannot see them.
title: Omniglot, Lake's runs
reader: omniglot
kind: drawings
rotations: true
archives:
  - url: https://raw.githubusercontent.com/brendenlake/omniglot/master/python/images_background.zip
    checksum: md5:68d2efa1b9178cc56df9314c21c6e718
    png_sha256: 71a1ca99688b462d3818e7fd1d96e592b0bc508754ea500c444035296bf74117
  - url: https://raw.githubusercontent.com/brendenlake/omniglot/master/python/one-shot-classification/all_runs.zip
    checksum: md5:e8996daecdf12afeeb4a53a179f06b19
few_shot_split: lake
splits:
  lake:
    val: [Armenian, Bengali, Early_Aramaic, Hebrew, Mkhedruli_(Georgian)]
    test: [runs]
