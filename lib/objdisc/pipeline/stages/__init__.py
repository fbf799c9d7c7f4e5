"""The stage table. Each stage reads its inputs, calls a library or submits a job, and returns a typed result."""

from objdisc.pipeline.stage import Stage
from objdisc.pipeline.stages.base import BaseStage
from objdisc.pipeline.stages.cluster import ClusterStage
from objdisc.pipeline.stages.detect import DetectStage
from objdisc.pipeline.stages.extract import ExtractStage
from objdisc.pipeline.stages.reduce import ReduceStage
from objdisc.pipeline.stages.train import TrainStage

STAGES: tuple[Stage, ...] = (BaseStage(), ExtractStage(), ClusterStage(), TrainStage(), DetectStage(), ReduceStage())
