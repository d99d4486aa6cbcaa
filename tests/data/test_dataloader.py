from functools import partial

import numpy as np
import pytest

from launcher import InputError, build_dataloader, build_dataset
from tests.data import examples
from tests.data.examples import ALPACA, IGNORED, PACK, TEXT, questions


@pytest.fixture
def job(tiny_model, tmp_path):
    return partial(examples.job, tiny_model, tmp_path)


def batches(loader):
    return list(loader.create_dict_iterator(num_epochs=1, output_numpy=True))


def ids(epoch):
    return [row for batch in epoch for row in batch["input_ids"].tolist()]


def test_each_worker_gets_its_own_rows_in_batches(job, monkeypatch):
    config = job(questions(9), ALPACA, **{"runner_config.batch_size": 2})
    rows = list(build_dataset(config)["input_ids"])
    monkeypatch.setenv("RANK_ID", "1")
    monkeypatch.setenv("RANK_SIZE", "2")
    loader = build_dataloader(config)
    assert loader.get_dataset_size() == 2
    assert loader.get_col_names() == ["input_ids", "labels", "loss_mask", "position_ids"]
    assert {(column.shape, column.dtype.name) for column in batches(loader)[0].values()} == {((2, 64), "int32")}
    assert ids(batches(loader)) == rows[1::2]
    assert ids(batches(build_dataloader(config, shard_id=0, num_shards=2))) == rows[:8:2]


def test_shuffled_shards_stay_apart_and_change_with_the_epoch(job):
    config = job(questions(20), ALPACA, loader={"shuffle": True})
    loaders = [build_dataloader(config, shard_id=rank, num_shards=2) for rank in (0, 1)]
    loaders[0].get_dataset_size(), loaders[0].output_shapes()  # only one worker looks ahead
    first, second = (loader.create_dict_iterator(num_epochs=2, output_numpy=True) for loader in loaders)
    epochs = [ids(first) + ids(second) for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(build_dataset(config)["input_ids"])


def test_unpadded_rows_are_padded_to_the_longest_of_their_batch(job):
    rows = [{"text": "x"}, {"text": "xxx"}]
    (batch,) = batches(build_dataloader(job(rows, TEXT | {"padding": False}, **{"train_dataset.batch_size": 2})))
    assert batch["input_ids"][0, 1:].tolist() == [0, 2, 2]
    assert batch["labels"][0].tolist() == [0, IGNORED, IGNORED, IGNORED]


def test_packed_batches_always_say_where_samples_end(job):
    arguments = [{"text": "x"}, {"text": "xx"}], TEXT | {"seq_length": 6}, PACK
    (batch,) = batches(build_dataloader(job(*arguments, **{"train_dataset.input_columns": ["input_ids", "labels"]})))
    assert batch["actual_seq_len"][0, :3].tolist() == [2, 5, 6]
    (batch,) = batches(build_dataloader(job(*arguments, loader={"create_attention_mask": True})))
    seen = [np.flatnonzero(row == 0).tolist() for row in batch["attention_mask"][0, 0]]
    assert seen == [[0], [0, 1], [2], [2, 3], [2, 3, 4], [5]]


def test_too_few_rows_for_a_batch(job):
    with pytest.raises(InputError, match="3 rows do not fill a batch of 4"):
        build_dataloader(job(questions(3), ALPACA, **{"train_dataset.batch_size": 4}))
