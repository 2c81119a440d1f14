"""What each flag in `scores.csv` tells the reader."""

MEANINGS = {
    "no_cells": "No nuclei were found, so there is no score.",
    "few_cells": "Fewer nuclei than the profile's min_cells.",
    "near_cutoff": "A clinical cut-off lies in the 95% interval, or the percentage is within a tenth of it.",
    "low_positive": "1 to 10% positive: confirm the result and check the controls.",
    "weak_staining": "Positive, but the intensity is weak: confirm the result.",
    "below_floor": "Scored negative, since fewer nuclei are positive than the profile's low_positive_floor.",
    "brown_background": "Over a quarter of the nuclei have brown around them.",
    "blurred": "Most nuclei have soft edges, so pale ones may have been missed.",
    "pigment_or_ink": "Over 2% of the objects found were excluded as pigment, ink or another colour.",
    "not_tumour_region": "Not marked as tumour, so there are no clinical scores.",
    "other_region_cut_out": "A smaller region that is not tumour overlapped this one and was cut out of it.",
    "regions_disagree": "The pooled regions differ in status: check that none is a control.",
    "outlines_only": "No marker was scored.",
    "no_roi_file": "The --rois folder has no file for this slide, so all its tissue was analysed.",
    "mpp_overridden": "--mpp differs by over 5% from the pixel size in the file.",
    "other_images_in_file": "The file holds several images, and only the largest was analysed.",
    "stale": "The latest attempt at this slide failed; this result is from an earlier run.",
}
