"""Training from start to finish, and scoring the trained models."""

import dataclasses
import zipfile

import numpy as np
import pytest
import torch
from helpers import ROOT, create_photo_directory, create_timm_directory, prepare_splits

from pipeline.core.errors import InputError
from pipeline.core.statistics import compute_calibration_error
from pipeline.core.tensors import hash_serialized_tensors
from pipeline.data.config import EpisodeParams
from pipeline.data.episodes import Episodes, sample_grouped_episode, sample_validation_index
from pipeline.data.spec import copy_dataset_archives, load_dataset_spec
from pipeline.data.split import Split
from pipeline.encoders import ENCODERS
from pipeline.evaluation.config import EvaluateParams
from pipeline.evaluation.episodic import evaluate_episodes
from pipeline.evaluation.index import sample_test_episodes
from pipeline.methods import METHODS
from pipeline.methods.method import Method, class_means
from pipeline.model.config import ModelParams
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.head import Head
from pipeline.model.model import Model
from pipeline.model.scoring import EpisodePredictions, SplitEmbeddings, fit_temperature, predict_episodes
from pipeline.training import loop
from pipeline.training.config import TrainParams
from pipeline.training.optimizers import Muon
from pipeline.training.trainer import create_model, resolve_train_params
from pipeline.training.validation import EpisodeValidator


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    return prepare_splits(ROOT / "sources/generated.yaml", tmp_path_factory.mktemp("generated"), size=20)


def run_training(
    splits, model_params=None, seed=0, checkpoint_path=None, on_point=lambda point: None, **train_params
):
    model = create_model(ModelParams(**(model_params or {})), splits["train"], 1, seed)
    params = resolve_train_params(
        TrainParams(**{"episodes": 6, "way": 6, "validations": 1} | train_params), model, splits["train"]
    )
    validator = EpisodeValidator(
        model, splits["val"], sample_validation_index(splits["val"], EpisodeParams(validation=1))
    )
    curve = loop.train_model(model, splits["train"], validator, params, seed, checkpoint_path, on_point)
    return model, curve, validator


def compute_accuracy(model, split, n_way=5):
    [episodes] = sample_test_episodes(split, EvaluateParams(ways=[n_way], shots=[1], episodes=50))
    return predict_episodes(SplitEmbeddings(model, split), episodes).compute_metrics()["accuracy"]


@pytest.fixture(scope="module")
def pixel_accuracy(splits):
    return compute_accuracy(
        create_model(ModelParams(encoder="pixels"), splits["train"], 1, 0), splits["test"]
    )


@pytest.mark.parametrize("method", METHODS)
def test_trained_model_beats_raw_pixels_and_survives_saving(splits, pixel_accuracy, method, tmp_path):
    episode_count = 120 if method == "siamese" else 50  # the contrastive loss converges more slowly
    model = run_training(splits, {"method": method, "encoder": "resnet"}, episodes=episode_count, way=12)[0]
    accuracy = compute_accuracy(model, splits["test"])
    assert accuracy > pixel_accuracy + 0.05  # seeds differ by about 0.015
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)  # for DDP
    model.save(tmp_path / "model")
    assert compute_accuracy(Model.load(tmp_path / "model"), splits["test"]) == accuracy


def test_constant_encoder_scores_chance_accuracy(splits):
    model = create_model(ModelParams(), splits["train"], 1, 0)
    for weight in model.encoder.parameters():
        weight.data.zero_()
    assert compute_accuracy(model, splits["test"]) == 0.2


def test_embedding_is_independent_of_batch(splits):
    model, pixels = run_training(splits)[0], splits["test"].load_pixels(np.arange(40))
    torch.testing.assert_close(model.embed(pixels[:1]), model.embed(pixels)[:1], atol=1e-4, rtol=1e-4)


def test_train_model_keeps_best_validation_weights(splits, monkeypatch):
    weight_hashes = []

    def get_fake_accuracy(validator):
        weight_hashes.append(hash_serialized_tensors(validator.model.state_dict()))
        return [0.5, 0.9, 0.7][len(weight_hashes) - 1]

    monkeypatch.setattr(EpisodeValidator, "compute_accuracy", get_fake_accuracy)
    model = run_training(splits, validations=3)[0]
    assert len(set(weight_hashes)) == 3
    assert hash_serialized_tensors(model.state_dict()) == weight_hashes[1]


@pytest.mark.parametrize(("final_accuracy", "is_unchanged"), [(0.4, True), (0.51, True), (0.9, False)])
def test_fine_tuning_keeps_pretrained_weights_unless_significantly_better(
    tmp_path, monkeypatch, capsys, final_accuracy, is_unchanged
):
    splits = prepare_splits(create_photo_directory(tmp_path / "photos", range(12)), tmp_path / "out", size=32)
    model_params = {"encoder": str(create_timm_directory(tmp_path / "timm")), "frozen": False}
    accuracies = iter([0.5, final_accuracy])
    initial_hash = hash_serialized_tensors(
        create_model(ModelParams(**model_params), splits["train"], 1, 0).state_dict()
    )
    monkeypatch.setattr(EpisodeValidator, "compute_accuracy", lambda validator: next(accuracies))
    model, curve, _ = run_training(splits, model_params, episodes=2)
    assert curve[0] == {"episode": 0, "val_accuracy": 0.5}
    assert (
        (hash_serialized_tensors(model.state_dict()) == initial_hash)
        == is_unchanged
        == (not len(model.training_hashes.pixel_hashes))
    )
    assert ("did not clearly beat the 50.0%" in capsys.readouterr().err) == is_unchanged


def test_confidence_interval_includes_between_class_variance(tmp_path):
    photos = create_photo_directory(tmp_path / "photos", range(20))
    test = prepare_splits(photos, tmp_path / "out", size=16)["test"]
    images = np.array(test.images)
    # Replace two of the four classes by noise.
    images[:16] = np.random.default_rng(0).integers(0, 255, images[:16].shape)
    test = dataclasses.replace(test, images=images)
    model = create_model(ModelParams(encoder="pixels"), test, 1, 0)
    results = evaluate_episodes(
        model, test, sample_test_episodes(test, EvaluateParams(shots=[1], episodes=500)), ""
    ).to_json()
    assert len(results["episodes"]["4way_1shot"]["classes"]) == 4
    assert results["metrics"]["4way_1shot"]["ci95"] > 0.3
    assert 0 < results["metrics"]["4way_1shot"]["ci95_episodes"] < 0.02


@pytest.mark.parametrize("method", ["prototypical", "siamese", "ridge"])
def test_verification_and_open_set_auroc_are_high_only_for_separable_classes(tmp_path, method):
    splits = prepare_splits(create_photo_directory(tmp_path / "photos", range(20)), tmp_path / "out", size=16)
    model = create_model(ModelParams(method=method, encoder="pixels"), splits["test"], 1, 0)

    def compute_metrics(test):
        results = evaluate_episodes(
            model, test, sample_test_episodes(test, EvaluateParams(shots=[1], episodes=20)), "", splits["val"]
        ).to_json()
        return [results["metrics"]["4way_1shot"]["unknown_auroc"], *results["verification"].values()]

    assert min(compute_metrics(splits["test"])) > 0.9
    assert (
        compute_metrics(dataclasses.replace(splits["test"], images=np.ones_like(splits["test"].images)))
        == [0.5] * 3
    )


def test_method_can_use_gradients_at_inference(splits, monkeypatch):
    class GradientStepMethod(Method):
        def forward(self, support, labels, queries):
            means = class_means(support, labels).detach().requires_grad_()
            (gradient,) = torch.autograd.grad(means.square().sum(), means)
            return -torch.cdist(queries, means - 0.01 * gradient)

    monkeypatch.setitem(METHODS, "stepping", GradientStepMethod)
    model, test = run_training(splits, {"method": "stepping"}, episodes=2)[0], splits["test"]
    results = evaluate_episodes(
        model, test, sample_test_episodes(test, EvaluateParams(episodes=5)), "", splits["val"]
    ).to_json()
    assert results["metrics"]["5way_5shot"]["accuracy"] > 0.4
    examples = LabeledEmbeddings.from_split(
        model, test.select_images(np.arange(len(test.images)) < sum(test.image_counts[:3]), 1)
    )
    assert Head.fit(model.scorer, examples).compute_probabilities(examples.embeddings).numpy().shape[1] == 3


def test_evaluate_reports_transductive_metrics_separately(tmp_path):
    test = prepare_splits(create_photo_directory(tmp_path / "photos", range(20)), tmp_path / "out", size=16)[
        "test"
    ]
    episode_sets = sample_test_episodes(test, EvaluateParams(shots=[1], episodes=20))
    tim, baseline = (
        evaluate_episodes(
            create_model(ModelParams(method=method, encoder="pixels"), test, 1, 0), test, episode_sets, ""
        ).to_json()
        for method in ("tim", "baseline")
    )
    names = ["4way_1shot", "4way_1shot_transductive", "4way_1shot_transductive_imbalanced"]
    assert list(tim["metrics"]) == list(tim["episodes"]) == names
    assert baseline["metrics"] == {names[0]: tim["metrics"][names[0]]}
    inductive, transductive, imbalanced = (tim["metrics"][name] for name in names)
    assert (
        inductive["calibration_error"] != transductive["calibration_error"] != imbalanced["calibration_error"]
    )
    assert imbalanced["accuracy"] > 0.9  # resampling keeps queries and targets aligned


def test_imbalanced_queries_have_dirichlet_class_proportions():
    episodes = Episodes(np.zeros((2000, 5, 16), int), shot=1)
    imbalanced = episodes.resample_imbalanced_queries()
    assert (
        imbalanced.query_indices.shape == (2000, 75)
        and (imbalanced.query_indices == episodes.resample_imbalanced_queries().query_indices).all()
    )
    sizes = (imbalanced.targets[..., None] == np.arange(5)).sum(1)
    assert (sizes / 75).mean(0) == pytest.approx(0.2, abs=0.01)
    assert (sizes / 75).var(0) == pytest.approx(0.2 * 0.8 / 11, rel=0.15)
    assert [len(set(row)) for row in imbalanced.query_indices] == sizes.clip(max=15).sum(1).tolist()


@pytest.mark.parametrize("encoder", ["resnet12", "resnet12_full"])
def test_resnet12_has_twelve_layers_and_accepts_minimum_image_size(encoder):
    network = ENCODERS[encoder](3, 16).eval()
    assert sum(weight.shape[2:] == (3, 3) for weight in network.parameters()) == 12
    assert network(torch.rand(2, 3, 16, 16)).shape == (2, 640 if "full" in encoder else 160, 1, 1)


@pytest.mark.parametrize(("channels", "size"), [(1, 32), (3, 16)])
def test_muon_step_preserves_encoder_equivariance(channels, size):
    torch.manual_seed(0)
    network, images = ENCODERS["equivariant"](channels, size).eval(), torch.rand(2, channels, size, size)
    filters = [weight for weight in network.parameters() if weight.ndim > 1]
    initial_embeddings = network(images).flatten(1)
    (initial_embeddings * torch.randn_like(initial_embeddings)).sum().backward()
    Muon([{"params": filters, "lr": torch.tensor(0.1)}], 0.9, 0.02).step()

    reference = network(images).view(2, -1, 8)
    assert not reference.flatten(1).allclose(initial_embeddings, atol=1e-3)
    for transformed in (images.rot90(1, (2, 3)), images.flip(3)):
        embeddings = network(transformed).view(2, -1, 8)
        assert embeddings.sort()[0].allclose(reference.sort()[0], atol=1e-3)
        assert not embeddings.allclose(reference, atol=1e-3)


@pytest.mark.parametrize("classes_per_group", [1, 3, 50])
def test_related_episodes_sample_distinct_classes_from_shared_groups(classes_per_group):
    names = [f"{alphabet}/{character}" for alphabet in range(40) for character in range(4)]
    split, rng = Split(np.zeros((320, 1)), names, [2] * 160, [0], None, ""), np.random.default_rng(0)
    classes = np.array(
        [split.get_labels(sample_grouped_episode(split, rng, 12, 2, classes_per_group)) for _ in range(200)]
    )
    assert (classes[..., 0] == classes[..., 1]).all() and {len(set(row)) for row in classes[..., 0]} == {12}
    mean_alphabet_count = np.mean([len(set(row // 4)) for row in classes[..., 0]])
    assert mean_alphabet_count == pytest.approx({1: 10.8, 3: 4.2, 50: 8.2}[classes_per_group], abs=0.4)


def test_splicing_changes_weights_and_requires_episodic_training(splits):
    models = [run_training(splits, episodes=2, spliced=fraction)[0] for fraction in (0, 0.5)]
    assert len({hash_serialized_tensors(model.state_dict()) for model in models}) == 2
    with pytest.raises(InputError, match=r"train\.spliced"):
        run_training(splits, {"method": "baseline"}, spliced=0.5)


def test_resolve_train_params_rejects_way_above_class_count(splits):
    with pytest.raises(InputError, match=r"train.way: 900 .* at most 800"):
        run_training(splits, way=900)


@pytest.mark.parametrize(("optimizer", "method"), [("muon", "auto"), ("adam", "auto"), ("muon", "baseline")])
def test_resumed_training_matches_uninterrupted_training(
    splits, optimizer, method, tmp_path, monkeypatch, capsys
):
    def interrupt_training(point):
        if point["episode"] == 5:
            raise KeyboardInterrupt

    def train_and_summarize(**options):
        model, curve, _ = run_training(
            splits, {"method": method}, optimizer=optimizer, validations=2, **options
        )
        return hash_serialized_tensors(model.state_dict()), model.config, curve

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    expected, checkpoint = train_and_summarize(), tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        train_and_summarize(checkpoint_path=checkpoint, on_point=interrupt_training)
    assert train_and_summarize(checkpoint_path=checkpoint) == expected
    assert "Resuming from episode 4" in capsys.readouterr().err


def test_training_restarts_from_corrupt_checkpoint(splits, tmp_path, capsys):
    checkpoint = tmp_path / "checkpoint"
    expected_curve = run_training(splits, checkpoint_path=checkpoint, episodes=2)[1]
    checkpoint.write_bytes(checkpoint.read_bytes()[:-4] + b"oops")
    assert run_training(splits, checkpoint_path=checkpoint, episodes=2)[1] == expected_curve
    assert "is corrupt" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_encoder_trains_in_requested_precision_with_float32_weights(splits, precision):
    model, output_dtypes = create_model(ModelParams(), splits["train"], 1, 0), set()
    first_layer = model.encoder[0][0]
    initial_weight = first_layer.weight.clone()
    params = resolve_train_params(
        TrainParams(episodes=2, way=4, precision=precision, device="cpu"), model, splits["train"]
    )
    first_layer.register_forward_hook(lambda layer, images, maps: output_dtypes.add(maps.dtype))
    loop.train_model(model, splits["train"], None, params, 0)
    assert output_dtypes == {getattr(torch, precision)}
    assert first_layer.weight.dtype == torch.float32 and first_layer.weight.isfinite().all()
    assert not first_layer.weight.equal(initial_weight)


@pytest.mark.parametrize("frozen", [True, False])
def test_timm_encoder_weights_change_only_when_not_frozen(tmp_path, frozen, monkeypatch):
    splits = prepare_splits(create_photo_directory(tmp_path / "photos", range(12)), tmp_path / "out", size=32)
    model_params = {"encoder": str(create_timm_directory(tmp_path / "timm")), "frozen": frozen}
    initial_weights = create_model(ModelParams(**model_params), splits["train"], 1, 0).encoder.state_dict()
    embedded_images, embed = [], Model.embed
    monkeypatch.setattr(
        Model, "embed", lambda self, pixels: embedded_images.extend(map(bytes, pixels)) or embed(self, pixels)
    )
    monkeypatch.setattr(loop, "_compute_standard_error", lambda *_: -1)  # so that the last weights are kept
    model = run_training(splits, model_params, validations=3)[0]
    final_weights = model.encoder.state_dict()  # may be bfloat16, depending on the CPU
    assert (
        all(final_weights[name].float().equal(weight.float()) for name, weight in initial_weights.items())
        == frozen
    )
    assert (len(set(embedded_images)) == len(embedded_images)) == frozen

    model.save(tmp_path / "model")
    (tmp_path / "timm").rename(tmp_path / "moved")
    pixels = splits["test"].load_pixels(np.arange(4))
    assert torch.equal(Model.load(tmp_path / "model").embed(pixels), model.embed(pixels))


def test_episode_summary_matches_reference_values():
    correct = np.array([[True, True], [True, False]])
    summary = EpisodePredictions(correct, np.full((2, 2), 0.9), correct).compute_metrics()
    assert summary == pytest.approx({"accuracy": 0.75, "ci95": 1.96 * 0.25, "calibration_error": 0.15})
    assert compute_calibration_error(np.array([0.9, 0.1]), np.array([False, True])) == pytest.approx(0.9)


def test_temperature_scaling_recovers_known_scale_and_smooths_targets():
    torch.manual_seed(0)
    logits = torch.randn(20_000, 5)
    assert fit_temperature(
        logits, torch.multinomial((3 * logits).softmax(1), 1)[:, 0], 20_000
    ) == pytest.approx(3, rel=0.05)
    # With 8 of 8 correct, Platt's smoothed target is 9/10.
    assert fit_temperature(torch.tensor([[1.0, 0.0]]), torch.tensor([0]), 8) == pytest.approx(
        np.log(9), rel=0.01
    )


def prepare_omniglot(name, directory, **data_params):
    source = ROOT / "sources" / name
    copy_dataset_archives(load_dataset_spec(source), "", directory / "cache", directory)
    return prepare_splits(
        source,
        directory / "out",
        [directory / archive.name for archive in load_dataset_spec(source).archives],
        **data_params,
    )


@pytest.mark.slow
@pytest.mark.real_data
def test_omniglot_has_vinyals_split_and_is_learnable(tmp_path):
    splits = prepare_omniglot("omniglot.yaml", tmp_path, size=20, rotations=False, mirrors=False)
    assert [len(split.class_names) for split in splits.values()] == [1028, 172, 423]
    assert [len(split.label_sizes) for split in splits.values()] == [1028, 688, 1692]
    assert len({name for split in splits.values() for name in split.class_names}) == 1623
    accuracy = compute_accuracy(run_training(splits, episodes=80, way=24)[0], splits["test"], n_way=20)
    assert accuracy > 0.8


@pytest.mark.slow
@pytest.mark.real_data
@pytest.mark.parametrize(("split_number", "character_count"), [(1, 136), (2, 156)])
def test_omniglot_minimal_split_has_five_background_alphabets(split_number, character_count, tmp_path):
    splits = prepare_omniglot(f"omniglot-small{split_number}.yaml", tmp_path, size=16, fit="stretch")
    names = splits["train"].class_names + splits["val"].class_names
    assert (len(names), len({name.split("/")[0] for name in names})) == (character_count, 5)
    assert splits["test"].has_fixed_episodes and len(splits["test"].class_names) == 400


@pytest.mark.slow
@pytest.mark.real_data
def test_omniglot_lake_runs_match_published_pairs(tmp_path):
    splits = prepare_omniglot("omniglot-lake.yaml", tmp_path, size=16, fit="stretch")
    assert len(splits["train"].class_names) + len(splits["val"].class_names) == 964
    [runs] = sample_test_episodes(splits["test"], EvaluateParams())
    assert runs.items.shape == (20, 20, 2)
    with zipfile.ZipFile(tmp_path / "all_runs.zip") as archive:  # run 1's key pairs item 1 with class 8
        pair = [
            splits["test"].transform(archive.read(f"run01/{name}.png"))
            for name in ("training/class08", "test/item01")
        ]
    assert (splits["test"].load_pixels(runs.items[0, 7]) == pair).all()


@pytest.mark.parametrize("method", ["prototypical", "relation"])
def test_all_views_averages_logits_over_dihedral_transforms(splits, method, tmp_path):
    single_view_model, all_views_model = (
        create_model(ModelParams(method=method, encoder="resnet", all_views=all_views), splits["train"], 1, 0)
        for all_views in (False, True)
    )
    for model in (single_view_model, all_views_model):
        params = resolve_train_params(TrainParams(episodes=6, way=6), model, splits["train"])
        loop.train_model(model, splits["train"], None, params, 0)
    all_views_model.save(tmp_path / "model")
    pixels, labels = splits["test"].load_pixels(np.arange(0, 100, 10)), torch.tensor([0, 0, 1, 1])

    def compute_logits(model, pixels):
        embeddings = model.embed(pixels.copy())[None]
        return model.scorer.compute_inductive_logits(
            model.scorer.fit(embeddings[:, :4], labels), embeddings[:, 4:]
        )

    views = [
        np.rot90(images, rotation_count, (1, 2))
        for images in (pixels, pixels[:, ::-1])
        for rotation_count in range(4)
    ]
    expected = sum(compute_logits(single_view_model, view) for view in views) / 8
    torch.testing.assert_close(
        compute_logits(Model.load(tmp_path / "model"), pixels), expected, atol=1e-4, rtol=1e-4
    )


def test_concatenated_split_returns_images_of_both_splits(splits):
    first, second = splits["train"], splits["val"]
    combined, indices = first.concatenate(second), np.array([len(first.images) + 7, 3, len(first.images)])
    assert (combined.load_pixels(indices) == [second.images[7], first.images[3], second.images[0]]).all()
    assert len(combined) == 8 * (len(first.images) + len(second.images))


def test_train_model_handles_dataset_larger_than_memory(splits, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.data.split.MAX_HASHED_IMAGES", 1000)
    shape = (500_000_000, *splits["train"].transform.shape)  # a sparse file of 200 GB
    images = np.lib.format.open_memmap(tmp_path / "images.npy", "w+", np.uint8, shape)
    large_split = dataclasses.replace(splits["train"], images=images, image_counts=[5_000_000] * 100)
    curve = run_training(splits | {"train": large_split.concatenate(splits["val"])}, episodes=3)[1]
    assert [point["episode"] for point in curve] == [1, 2, 3]
    (tmp_path / "images.npy").unlink()
