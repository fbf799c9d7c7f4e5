from objdisc.evaluation.ground_truth import UNMATCHED
from objdisc.evaluation.matching import match_regions
from support.builders import make_submission_table

BOX = (0, 0, 10, 10)


def test_later_object_overwrites_overlapped_class_but_not_matched_class(make_ground_truth):
    ground_truth = make_ground_truth([(1, "a", BOX), (1, "b", (0, 0, 10, 12))])

    matches = match_regions(make_submission_table([(1, BOX, 0), (1, BOX, -1), (2, BOX, 0)]), ground_truth)

    assert matches.overlapped_classes.tolist() == [1, UNMATCHED, UNMATCHED]
    assert matches.matched_classes.tolist() == [0, UNMATCHED, UNMATCHED]
