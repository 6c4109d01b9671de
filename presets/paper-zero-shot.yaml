# Snell et al. 2017 on CUB: GoogLeNet, ten crops, uncropped images. Run `dvc repro zero_shot`.
cub: {crop_to_box: false}
zero_shot: {method: prototypical, encoder: googlenet, size: 224, ten_crops: true}
