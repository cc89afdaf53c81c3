"""Lines of PyTorch programs that must go on working when only the loader's line has changed."""

import itertools
import random
import traceback

import numpy
import pytest

from devicestack import DeviceLoader, LoaderWarning
from support import need


def test_attributes_that_training_scripts_read():
    source, sampler = [1, 2, 3], [2, 0]
    loader = DeviceLoader(source, batch_size=2, sampler=sampler, shuffle=None)
    assert (loader.dataset is source, loader.sampler is sampler, loader.batch_size) == (1, 1, 2)
    batched = DeviceLoader(source, batch_sampler=[sampler])
    assert (batched.sampler, batched.batch_size) == (None, None)
    assert list(batched.batch_sampler) == [sampler]
    with pytest.raises(TypeError, match="for trainers"):
        list(loader.batch_sampler)


def test_subclass_may_keep_its_own_values_under_those_names():
    class Loader(DeviceLoader):
        def __init__(self):
            self.dataset = "mine"
            super().__init__(range(2))
            self.batch_size = self.collate_fn = 8

    loader = Loader()
    assert (loader.dataset, loader.batch_size, list(loader)) == ("mine", 8, [0, 1])


@pytest.mark.parametrize("batch_size", [1, 2])
def test_size_in_a_sample(batch_size):
    samples = [{"size": need("torch").Size((3, 5))}] * batch_size
    (batch,) = DeviceLoader(samples, batch_size=batch_size, arrays="torch")
    assert [each.tolist() for each in batch["size"]] == [[3] * batch_size, [5] * batch_size]


def test_subset_is_read_by_samples_unless_its_dataset_reads_batches():
    class Rows:
        def __getitem__(self, index):
            return random.random() / (index - 5)

    class Batches:
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    def draws(batch_size):
        options = {"batch_size": batch_size, "seed": 0, "isolate_random": True}
        return numpy.concatenate(list(DeviceLoader(subset(Rows(), range(4)), **options))).tolist()

    subset = need("torch").utils.data.Subset
    assert draws(1) == draws(4)
    with pytest.raises(ZeroDivisionError, match="loading sample 5 of"):
        list(DeviceLoader(subset(Rows(), range(8)), batch_size=8))
    assert next(iter(DeviceLoader(subset(Batches(), range(2)), batch_size=2))).tolist() == [2, 2]


def test_dataset_that_also_poses_as_an_array_is_read_by_samples():
    class Normalised:
        data = numpy.array([[1.0, 2.0], [4.0, 8.0]])
        shape = data.shape

        def __array__(self, *args, **kwargs):
            return self.data

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.data[index] / self.data[index].max()

    assert next(iter(DeviceLoader(Normalised(), batch_size=2))).tolist() == [[0.5, 1]] * 2


def test_set_epoch_that_needs_more_than_the_epoch_is_the_programs_to_call():
    class Curriculum(list):
        def set_epoch(self, epoch, total):
            self[:] = [epoch / total]

    source = Curriculum()
    source.set_epoch(1, 4)
    assert list(DeviceLoader(source)) == [0.25]


def test_resuming_a_shuffled_dataloader_warns():
    data = need("torch").utils.data

    def resume(shuffle):
        first, second = (DeviceLoader(data.DataLoader(range(4), shuffle=shuffle)) for _ in "ab")
        list(itertools.islice(first, 2))
        second.load_state_dict(first.state_dict())
        return [batch.item() for batch in second]

    assert resume(False) == [2, 3]
    with pytest.warns(LoaderWarning, match="shuffles anew.*StatefulDataLoader"):
        resume(True)


def test_inline_error_shows_no_exception_of_the_loaders_own():
    with pytest.raises(ValueError, match="two") as caught:
        list(DeviceLoader(["1", "two"], transform=int, workers=0))
    assert "During handling" not in "".join(traceback.format_exception(caught.value))
