import keras
import numpy as np
import tensorflow as tf
from helpers import assert_exported, from_rows

import daskload


def test_tfrecord_round_trips(exportable, tmp_path):
    is_double = exportable.dtype == np.float64
    types = dict.fromkeys(["row_id", "feature_indices", "label_indices"], tf.int64)
    types |= {"feature_values": tf.string if is_double else tf.float32, "label_values": tf.float32}
    spec = {name: tf.io.RaggedFeature(type) for name, type in types.items()}
    records = tf.data.TFRecordDataset(daskload.export(exportable, tmp_path, "tfrecord")).batch(
        10**6
    )
    rows = {
        name: own.to_list() for name, own in tf.io.parse_example(next(iter(records)), spec).items()
    }
    values = [np.frombuffer(own[0]) if is_double else own for own in rows["feature_values"]]
    features = from_rows(rows["feature_indices"], values, exportable.n_features)
    labels = from_rows(rows["label_indices"], rows["label_values"], exportable.n_labels)
    assert_exported(exportable, np.ravel(rows["row_id"]), features, labels)


def test_tfrecord_holds_fields(tmp_path):
    table = {
        "n": [-(2**60), 1],
        "flag": [True, False],
        "größe": ["é", None],
        "v": np.eye(2, dtype="f2"),
    }
    dataset = daskload.add_fields(
        daskload.convert(np.eye(2), tmp_path / "data", shuffle=False), table
    )
    types = {"n": tf.int64, "flag": tf.int64, "größe": tf.string, "v": tf.float32}
    records = tf.data.TFRecordDataset(daskload.export(dataset, tmp_path / "out", "tfrecord")).batch(
        2
    )
    rows = tf.io.parse_example(
        next(iter(records)), {n: tf.io.RaggedFeature(t) for n, t in types.items()}
    )
    assert {name: found.to_list() for name, found in rows.items()} == {
        "n": [[-(2**60)], [1]],
        "flag": [[1], [0]],
        "größe": [["é".encode()], [b""]],
        "v": [[1, 0], [0, 1]],
    }


def test_keras_trains_from_batches(source, tmp_path):
    dataset = daskload.convert(source.features, tmp_path, labels=source.features[:, :12] > 0)
    batches = daskload.batches(dataset, 50)

    def epoch():
        for features, labels in batches:
            entries = features.tocoo()
            yield (
                tf.SparseTensor(np.transpose(entries.coords), entries.data, entries.shape),
                labels.toarray(),
            )

    signature = tf.SparseTensorSpec((None, 60), tf.float32), tf.TensorSpec((None, 12), tf.float32)
    model = keras.Sequential([keras.Input((60,), sparse=True), keras.layers.Dense(12)])
    model.compile(keras.optimizers.Adam(0.1), keras.losses.BinaryCrossentropy(from_logits=True))
    data = tf.data.Dataset.from_generator(epoch, output_signature=signature).repeat()
    losses = model.fit(
        data, epochs=5, steps_per_epoch=len(batches), shuffle=False, verbose=0
    ).history["loss"]
    assert losses[-1] < 0.4 * losses[0]
