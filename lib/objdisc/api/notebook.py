"""A run as self-contained HTML, for a notebook."""

import base64

import jinja2
import numpy as np
import pyarrow as pa
from PIL import Image

from objdisc.data.images import ImageRecord, UnreadableImageError, encode_image
from objdisc.run_store.completed_run import CompletedRun
from objdisc.storage.files import DECODE_THREAD_COUNT, map_in_threads
from objdisc.structures.arrays import Array

MAX_CLUSTER_COUNT = 12
MAX_CROPS_PER_CLUSTER = 6
CROP_SIZE = 96
MIN_DECODED_SIZE = 640

_TEMPLATE = """\
<p><b>{{ path }}</b>: {{ cluster_count }} clusters of {{ region_count }} regions.
{% if cluster_count > rows | length %}These are the {{ rows | length }} largest.{% endif %}</p>
<table>
<tr><th>Id</th><th>Name</th><th>Suggested name</th><th>Regions</th><th>Images</th><th></th></tr>
{% for cluster, crops in rows %}
<tr>
<td>{{ cluster.cluster_id }}</td><td>{{ cluster.name }}</td><td>{{ cluster.suggested_name or "" }}</td>
<td>{{ cluster.region_count }}</td><td>{{ cluster.image_count }}</td>
<td style="text-align: left">
{% for crop in crops %}<img style="display: inline" alt="" src="data:image/jpeg;base64,{{ crop }}"> {% endfor %}
</td>
</tr>
{% endfor %}
</table>
"""


def render_run(run: CompletedRun, clusters: pa.Table, regions: pa.Table) -> str:
    """Return a table of the largest clusters, with crops of their best regions in the images that are available."""
    images = run.locate_images(is_required=False).available_images
    table = run.discovery_table
    score_order = np.argsort(-regions["score"].to_numpy(), kind="stable")
    score_order = score_order[np.isin(run.image_indices[score_order], [*images])]

    def encode_crops(cluster_id: int) -> list[str]:
        rows = score_order[table.cluster_ids[score_order] == cluster_id][:MAX_CROPS_PER_CLUSTER]
        return [*filter(None, (_encode_crop(images[run.image_indices[row]], table.boxes[row]) for row in rows))]

    largest = clusters.sort_by([("region_count", "descending")])[:MAX_CLUSTER_COUNT]
    crops = map_in_threads(encode_crops, largest["cluster_id"].to_pylist(), DECODE_THREAD_COUNT)
    return (
        jinja2.Environment(autoescape=True)
        .from_string(_TEMPLATE)
        .render(
            path=run.path,
            cluster_count=len(clusters),
            region_count=len(regions),
            rows=list(zip(largest.to_pylist(), crops, strict=True)),
        )
    )


def _encode_crop(record: ImageRecord, box: Array) -> str | None:
    try:
        decoded = record.decode(MIN_DECODED_SIZE)
    except UnreadableImageError:
        return None
    x1, y1, x2, y2 = decoded.scale_boxes(box).astype(int).tolist()
    crop = decoded.image.crop((x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)))
    width, height = (max(1, side * CROP_SIZE // max(crop.size)) for side in crop.size)
    thumbnail = Image.new("RGB", (CROP_SIZE, CROP_SIZE))
    thumbnail.paste(crop.resize((width, height)), ((CROP_SIZE - width) // 2, (CROP_SIZE - height) // 2))
    return base64.b64encode(encode_image(thumbnail, "JPEG")).decode()
