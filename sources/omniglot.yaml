# Omniglot (Lake, Salakhutdinov and Tenenbaum 2015; MIT license), split as in Vinyals et al. 2016.
title: Omniglot
reader: omniglot
kind: drawings
rotations: true
archives:
  - url: https://raw.githubusercontent.com/brendenlake/omniglot/master/python/images_background.zip
    checksum: md5:68d2efa1b9178cc56df9314c21c6e718
    png_sha256: 71a1ca99688b462d3818e7fd1d96e592b0bc508754ea500c444035296bf74117
  - url: https://raw.githubusercontent.com/brendenlake/omniglot/master/python/images_evaluation.zip
    checksum: md5:6b91aef0f799c5bb55b94e3f2daec811
    png_sha256: 748bfbe557520aab543e31b7cb103f75cc655361f4e6b7fe1ccede747c9710f7
few_shot_split: vinyals
splits:
  vinyals: # whole alphabets, or single characters
    val: [Armenian, Bengali, Early_Aramaic, Hebrew, Mkhedruli_(Georgian)]
    test: [Gurmukhi/character42, Gurmukhi/character43, Gurmukhi/character44, Gurmukhi/character45,
      Kannada, Keble, Malayalam, Manipuri, Mongolian, Old_Church_Slavonic_(Cyrillic), Oriya,
      Sylheti, Syriac_(Serto), Tengwar, Tibetan, ULOG]
