// Crops, from a cluster's sprite sheet or from an image's preview.
const CROP_CONTEXT_RATIO = 1.15; // as in thumbnails.py

function createSpriteCrop(id, index) {
  const style = `object-position: ${(100 * index) / Math.max(1, clusters[id].cropImageIndices.length - 1)}%`;
  return createElement("img", {
    class: "crop",
    loading: "lazy",
    alt: "",
    style,
    src: `${REPORT.directories.clusters}/${id}-crops.jpg`,
  });
}

// Shows a square around the region, dimmed outside its box.
function createRegionCrop({ clusterId, cropIndex, imageIndex, box: [x1, y1, x2, y2] }) {
  if (cropIndex >= 0) return createSpriteCrop(clusterId, cropIndex);
  const [width, height] = imageSizes[imageIndex];
  const side = Math.max(4, CROP_CONTEXT_RATIO * Math.max(x2 - x1, y2 - y1));
  return createSvgElement(
    "svg",
    { class: "crop", viewBox: `${(x1 + x2 - side) / 2} ${(y1 + y2 - side) / 2} ${side} ${side}`, "aria-hidden": true },
    createSvgElement("image", { href: getPreviewUrl(imageIndex), width, height, preserveAspectRatio: "none" }),
    createSvgElement("path", { d: `M0 0H${width}V${height}H0zM${x1} ${y1}H${x2}V${y2}H${x1}z` }),
  );
}

// Returns up to `count` typical crops of the clusters `ids`, in round-robin order.
function createTypicalCrops(ids, count) {
  return [...Array(count).keys()]
    .flatMap((index) => ids.filter((id) => index < clusters[id].typicalCount).map((id) => [id, index]))
    .slice(0, count)
    .map(([id, index]) => createSpriteCrop(id, index));
}
