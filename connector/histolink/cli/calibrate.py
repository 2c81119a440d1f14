from typing import Any

import histolink
from histolink.cli.console import conclude
from histolink.cli.options import add_analysis_options, add_command


def _run(**options: Any) -> int:
    calibration = histolink.calibrate(**options)
    return conclude(histolink.Run(calibration.output, [], calibration.failures, [calibration.source]), shown=None)


def add_to(commands: Any) -> None:
    parser = add_command(commands, "calibrate", "Fit a marker's settings to your readers' labels or scores.", _run)
    parser.add_argument("dataset", metavar="DATASET", help="a dataset folder, or with --scores a result folder")
    parser.add_argument("-o", "--output", required=True, metavar="PROFILE", help="the TOML file to write")
    parser.add_argument("--scores", metavar="TABLE", help="readers' scores of the slides, as for agree")
    add_analysis_options(parser, for_calibration=True)
