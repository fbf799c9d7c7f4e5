"""Files on local disks and in object storage. This package knows nothing of runs or images."""
