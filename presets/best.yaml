# The most accurate configuration for Omniglot: a wider encoder, some spliced classes, and all views.
# The encoder crops 32 of the 34 pixels, so each view is also translated.
data: {size: 34}
model: {encoder: equivariant_wide, all_views: true}
train: {spliced: 0.25, lr: 0.02, validations: 1}
