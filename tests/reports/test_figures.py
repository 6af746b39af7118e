import numpy as np
import pytest

from brain_decoding.reports.figures import plot_confusion_matrix


@pytest.mark.parametrize("name_length", [1, 10, 30, 100])
def test_confusion_matrix_keeps_its_size_with_long_class_names(name_length):
    figure = plot_confusion_matrix(np.eye(2, dtype=int), ["W" * name_length, "a"], "Title")
    figure.draw_without_rendering()
    assert figure.axes[0].get_window_extent().width / figure.dpi > 1
