"""The benchmarks' shared code, and smoke tests of the commands that need no download."""

import re

import numpy as np
import pytest
import torch
from helpers import create_textured_photo, create_timm_directory

from benchmarks import gpu, user_classes
from benchmarks.accuracy import TABLES
from benchmarks.omniglot_analysis import find_rotational_symmetries
from benchmarks.tables import RESULTS_PAGE, print_table
from pipeline.model.embeddings import LabeledEmbeddings


def parse_rows(markdown):
    rows = [[cell.strip() for cell in line[1:-1].split("|")] for line in re.findall(r"(?m)^\|.*", markdown)]
    return {label: cells for label, *cells in rows if not label.startswith("-")}


def test_print_table_replaces_only_the_named_block(tmp_path):
    page, other_block = tmp_path / "page.md", "<!-- table: b -->\nkept\n<!-- end -->\n"
    page.write_text(f"Before.\n<!-- table: a -->\nold\n<!-- end -->\n{other_block}")
    print_table("a", [["x"], [r"\1"]], "CPU", publish=True, page=page)
    table = "| x  |\n| -- |\n| \\1 |\n\n<sub>CPU</sub>\n"
    assert page.read_text() == f"Before.\n<!-- table: a -->\n\n{table}\n<!-- end -->\n{other_block}"
    with pytest.raises(SystemExit, match="must have one `<!-- table: c -->`"):
        print_table("c", [["x"]], "", publish=True, page=page)


def test_results_page_has_a_block_for_each_accuracy_table():
    assert set(TABLES) <= set(re.findall(r"<!-- table: (\S+) -->", RESULTS_PAGE.read_text("utf-8")))


def test_find_rotational_symmetries_detects_indistinguishable_rotations():
    torch.manual_seed(0)
    appearances = torch.tensor([[0, 1, 2, 3], [0, 1, 0, 1], [0, 0, 0, 0]]).T  # like the letters F, S and O
    embeddings = 10 * torch.eye(4)[appearances][:, :, None] + torch.randn(4, 3, 20, 4)
    assert find_rotational_symmetries(embeddings).T.tolist() == [
        [False] * 3,
        [False, True, False],
        [True] * 3,
    ]


def test_sample_tasks_keeps_test_images_out_of_the_support():
    indices = torch.arange(12)
    examples = LabeledEmbeddings(["a", "b"], indices, indices // 6, indices)
    dataset = user_classes.EmbeddedDataset("name", examples, np.arange(12) % 6 < 4)
    [(support, queries)] = dataset.sample_tasks([16], 1)
    assert support.class_sizes.tolist() == [3, 3]  # half of each class
    assert queries.embeddings.tolist() == [4, 5, 10, 11]
    assert not torch.isin(support.embeddings, queries.embeddings).any()


@pytest.mark.slow
def test_user_classes_prints_the_rows_of_the_results_page(tmp_path, capsys):
    for label in range(4):
        (directory := tmp_path / f"datasets/colors/{label}").mkdir(parents=True)
        for index in range(8):
            create_textured_photo(label, index).save(directory / f"{index}.png")
    user_classes.main(
        tmp_path / "datasets",
        str(create_timm_directory(tmp_path / "encoder")),
        draw_count=1,
        reliability=False,
    )
    rows = parse_rows(capsys.readouterr().out)
    assert {"**default**"} < rows.keys() <= parse_rows(RESULTS_PAGE.read_text("utf-8")).keys()
    assert min(map(float, rows["**default**"])) > 25  # chance


@pytest.mark.slow
def test_gpu_benchmark_runs_offline_at_the_tiny_size(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    gpu.main(str(create_timm_directory(tmp_path / "encoder")), "test_vit", "tiny")
    _, training, episode, photographs = parse_rows(capsys.readouterr().out).values()
    assert re.fullmatch(r"[\d.]+ s, [\d.]+%", training[0])
    assert re.fullmatch(r"([\d,.]+ ms ){2}[\d.]+x", " ".join(episode))
    assert re.fullmatch(r"([\d,.]+ images/s ){2}[\d.]+x", " ".join(photographs))
