# A fast option for birds and slow machines: prototypes on a frozen DINOv2, here on CUB.
# With model.frozen: false, it is fine-tuned with random crops, flips and color jitter.
data: {source: sources/cub.yaml, kind: photos, rotations: false, mirrors: false}
model: {encoder: vit_small_patch14_dinov2.lvd142m, distance: cosine}
zero_shot: {datasets: []}
