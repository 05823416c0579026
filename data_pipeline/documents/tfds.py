"""Data sets that tensorflow-datasets has prepared. Nothing here needs TensorFlow, or downloads."""

import re
import struct
from collections.abc import Iterator
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from data_pipeline.documents import parquet
from data_pipeline.documents.records import Fields, Records, checked, find_field
from data_pipeline.errors import UserError

PREFIX = "tfds:"
_SHARD = re.compile(r".*\.(tfrecord|array_record|parquet)-\d+-of-\d+")


def is_dataset(folder: Path) -> bool:
    return (folder / "dataset_info.json").is_file() and (folder / "features.json").is_file()


def is_shard(path: Path) -> bool:
    return bool(_SHARD.fullmatch(path.name))


def shards_by_name(name: str) -> list[str]:
    """Of `tfds:NAME`, or of `tfds:NAME@SPLIT`."""
    dataset, _, split = name.removeprefix(PREFIX).partition("@")
    folder = folder_of(dataset)
    return [f"{folder}/{shard}" for shard in shard_names(folder, split or "train")]


def folder_of(dataset: str) -> str:
    finder = _library(PREFIX + dataset, "tensorflow_datasets.core.read_only_builder")
    try:
        return str(finder.builder_from_files(dataset).data_dir)
    except ValueError as error:
        raise UserError(
            f"{PREFIX}{dataset}: {str(error).partition('. ')[0]}; prepare it with `tfds build {dataset}`, "
            "or set TFDS_DATA_DIR to where it is"
        ) from None


def shards_by_split(folder: Path | str) -> dict[str, list[str]]:
    library = _library(folder, "tensorflow_datasets.core.read_only_builder")
    try:
        splits = library.builder_from_directory(str(folder)).info.splits
    except Exception as error:  # Of JSON, of protobuf or of the library itself.
        raise UserError(f"{folder}: the data set's description cannot be read ({error})") from None
    return {split: splits[split].filenames for split in splits}


def shard_names(folder: Path | str, split: str = "train") -> list[str]:
    if split not in (splits := shards_by_split(folder)):
        raise UserError(
            f"{folder} has no split {split!r} among {list(splits)}: name one as {PREFIX}NAME@SPLIT, "
            f"or its files as '{folder}/*-SPLIT.*'"
        )
    return splits[split]


def read(path: Path, stream: IO[bytes], field: str) -> Records:
    for place, features in _features(path, stream):
        values = features[field if field in features else find_field(sorted(features), field, place)]
        texts = list(values.bytes_list.value)
        yield checked(texts[0] if len(texts) == 1 else texts, field, place)


def read_fields(path: Path, stream: IO[bytes]) -> Fields:
    """The files cannot tell a list of one value from that value, so it comes as the value."""
    for place, features in _features(path, stream):
        lists = {
            name: [*values.bytes_list.value, *values.int64_list.value, *values.float_list.value]
            for name, values in features.items()
        }
        yield place, {name: values[0] if len(values) == 1 else values for name, values in lists.items()}


def _features(path: Path, stream: IO[bytes]) -> Iterator[tuple[str, Any]]:
    parse = _library(path, "tensorflow_datasets.proto.tf_example_generated_pb2").Example.FromString
    damage = _library(path, "google.protobuf.message").DecodeError
    if ".parquet-" in path.name:
        examples = parquet.column(path, stream, "data")
    else:
        examples = (
            _tfrecord_examples(path, stream) if ".tfrecord-" in path.name else _array_record_examples(path)
        )
    for number, example in enumerate(examples, 1):
        place = f"{path}: example {number}"
        try:
            yield place, parse(example).features.feature
        except damage:
            raise UserError(f"{place} is damaged") from None


def _tfrecord_examples(path: Path, stream: IO[bytes]) -> Iterator[bytes]:
    """Each is its length, a checksum, its bytes and another checksum."""
    while header := stream.read(12):
        size = struct.unpack("<QI", header)[0] if len(header) == 12 else 2**31
        if size >= 2**31 or len(record := stream.read(size + 4)) < size + 4:
            raise UserError(f"{path}: the TFRecord file is cut off or damaged")
        yield record[:-4]


def _array_record_examples(path: Path) -> Iterator[bytes]:
    if not isinstance(path, Path):
        raise UserError(f"{path}: ArrayRecord files are read from a disk; copy them, or mount the bucket")
    reader = _library(path, "array_record.python.array_record_module").ArrayRecordReader
    try:
        with closing(reader(str(path))) as file:
            for _ in range(file.num_records()):
                yield file.read()
    except RuntimeError as error:
        raise UserError(f"{path}: the ArrayRecord file is cut off or damaged ({error})") from None


def _library(needed_by: object, name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise UserError(f'{needed_by}: tensorflow-datasets needs pip install "robertax[tfds]"') from None
