// The regions that the report can show. `list_regions` in regions.py describes the stored rows.
const REGION_COLUMN_COUNT = 7;

const imageSizes = SCRIPT_DATA.sizes; // the original [width, height] of each image that has a preview
const regionsByCluster = new Map();

const hasPreview = (imageIndex) => imageIndex in imageSizes;
const getPreviewUrl = (imageIndex) => `${REPORT.directories.images}/${imageIndex}.jpg`;
const getRegionKey = ({ image, box }) => `${box} ${image}`; // also of a drop or a move

function decodeRegions(clusterId) {
  const values = SCRIPT_DATA.rows[clusterId] ?? [];
  const cropKeys = clusters[clusterId].cropImageIndices.map(
    (imageIndex, index) => `${imageIndex},${details.cropBoxes[clusterId]?.[index]}`,
  );
  return Array.from({ length: values.length / REGION_COLUMN_COUNT }, (_, index) => {
    const row = values.slice(index * REGION_COLUMN_COUNT, (index + 1) * REGION_COLUMN_COUNT);
    return {
      clusterId,
      imageIndex: row[0],
      image: details.fileNames[row[0]],
      box: row.slice(1, 5),
      score: row[5] / SCRIPT_DATA.scale, // negative if it is unknown
      typicality: row[6] / SCRIPT_DATA.scale,
      cropIndex: cropKeys.indexOf(`${row.slice(0, 5)}`), // into the cluster's sprite sheet, or -1
    };
  });
}

// Each call returns the same objects, so a Set can hold them.
function getRegions(clusterId) {
  if (!regionsByCluster.has(clusterId)) regionsByCluster.set(clusterId, decodeRegions(clusterId));
  return regionsByCluster.get(clusterId);
}

// Returns the regions of the clusters `ids` that have a score, and pixels to show.
const getViewableRegions = (ids) =>
  ids
    .flatMap(getRegions)
    .filter((region) => region.score >= 0 && (region.cropIndex >= 0 || hasPreview(region.imageIndex)));

const getImageRegions = (imageIndex) =>
  allIds
    .filter((id) => details.imageIndices[id].includes(imageIndex))
    .flatMap(getRegions)
    .filter((region) => region.imageIndex === imageIndex);
