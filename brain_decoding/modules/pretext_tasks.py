"""The pretext task of each value of `pretrain.pretext`."""

from brain_decoding.modules.jepa import ConnectivityPretext, MaskedPretext, PretextTask
from brain_decoding.modules.series_jepa import SeriesPretext

PRETEXT_TASKS: dict[str, type[PretextTask]] = {
    "connectivity": ConnectivityPretext,
    "masked": MaskedPretext,
    "series": SeriesPretext,
}
