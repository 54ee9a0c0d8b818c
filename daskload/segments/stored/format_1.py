"""Format 1, mapped to today's manifest as it is read. Nothing stored is changed."""

from typing import Any

from daskload.segments.builtin import FEATURES, LABELS, ROW_NAME


def as_format_2(body: dict[str, Any]) -> dict[str, Any]:
    schema = body["schema"]
    matrices = [name for name in (FEATURES, LABELS) if schema[name]]
    fields = [
        {"name": name, "type": "matrix", "names_checksum": None, **schema[name]}
        for name in matrices
    ]
    fields += [{"name": ROW_NAME, "type": "text"}] * bool(schema["has_row_names"])

    def row_group(group: dict[str, Any]) -> dict[str, Any]:
        counts = {FEATURES: group["n_feature_entries"], LABELS: group["n_label_entries"]}
        return {
            "n_rows": group["n_rows"],
            "n_items": [counts.get(field["name"]) for field in fields],
            "longest_row": None,
            "edges": [group["extent"]["start"], group["extent"]["stop"]],
            "crc32s": [group["extent"]["crc32"]],
        }

    parts = [
        part | {"row_groups": list(map(row_group, part["row_groups"]))} for part in body["parts"]
    ]
    return body | {"fields": fields, "parts": parts, "additions": []}
