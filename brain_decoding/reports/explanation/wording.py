"""The sentences and labels that differ between explanations of classes and of a measurement."""

from dataclasses import dataclass

from brain_decoding.explanation.fold_averaging import PooledExplanation


@dataclass(frozen=True, kw_only=True)
class Wording:
    """Text for one type of target. `{unit}` stands for region, voxel or grayordinate.

    Attributes:
        outputs: What the network computes.
        pattern_method: Defines a linear model's importance.
        gradient_method: Defines any other network's importance.
        importance: Says what importance means.
        relative_label: Of a colour bar whose maximum is 1; `{quantity}` is what it shows.
        directions: Name a negative and a positive direction of a connection or of activation.
        connections: Introduces the figures of connections.
        direction_figure: The second figure's description, and its colour bar's label.
        frequencies: Introduces the figures of spectra.
        feature_kinds: Defines the contributions.
        contribution_column: The name of their column.
        attention_panels: Lists the figures of attention.
        patterns: Defines the activation pattern of a `{quantity}`.
        weights: Defines a weight.
        time_courses: Defines the two curves of a `{fraction}` of the regions.
        course_labels: The legend of those curves.
        course_columns: Their columns.
        course_axis: The label of their axis.
        removal_scores: Defines the scores of the removal check.
        small_test_set: Says what a small test set contributes.
    """

    outputs: str
    pattern_method: str
    gradient_method: str
    importance: str
    relative_label: str
    directions: tuple[str, str]
    connections: str
    direction_figure: tuple[str, str]
    frequencies: str
    feature_kinds: str
    contribution_column: str
    attention_panels: str
    patterns: str
    weights: str
    time_courses: str
    course_labels: tuple[str, str]
    course_columns: tuple[str, str]
    course_axis: str
    removal_scores: str
    small_test_set: str


CLASSIFICATION = Wording(
    outputs="logits",
    pattern_method=(
        "A feature's importance for a class is its correlation with the class's logit in one set "
        "of samples, times its correlation with the class itself in a separate set."
    ),
    gradient_method=(
        "Importance is the mean of integrated gradients over a class's windows, from a neutral "
        "baseline near the mean: how much each feature raises the class's logit over the other "
        "logits."
    ),
    importance=(
        "Positive importance is evidence for the true class, whether the feature is higher or "
        "lower in it than in the others. It is not causal, and includes artefacts that differ by "
        "task."
    ),
    relative_label="{quantity} / class maximum",
    directions=("lower in this class", "higher in this class"),
    connections=(
        "First the importance of connections, then how connectivity in each class differs from "
        "the mean of the classes, in the model's own measure."
    ),
    direction_figure=("Connectivity change", "Connectivity minus the mean"),
    frequencies=(
        "The importance of each region's amplitude at each frequency. A peak at the rate of a "
        "task's blocks or trials means that the model identifies the task by its timing, and may "
        "not generalise to another design."
    ),
    feature_kinds=(
        "How much each kind of feature raises the true class's logit over the others, relative to "
        "an average window."
    ),
    contribution_column="logits",
    attention_panels="for each layer, then for each class",
    patterns=(
        "A class's pattern (Haufe et al. 2014) is the covariance of each {unit}'s {quantity} with "
        "the class's standardised logit. Red {unit}s are more active when the model favours the "
        "class over the others, and blue ones less active. Similar classes have correlated logits, "
        "and hence similar patterns."
    ),
    weights="A weight is the change in a class's logit, relative to the mean logit,",
    time_courses=(
        "The mean activation of the {fraction:.0%} of {unit}s with the highest pattern for each "
        "class, in that class's samples and in the others."
    ),
    course_labels=("This class", "Other classes"),
    course_columns=("this_class", "other_classes"),
    course_axis="Normalised activation",
    removal_scores="the right probability is the mean probability of the true class",
    small_test_set="Its class means are compared with",
)
REGRESSION = Wording(
    outputs="predicted values",
    pattern_method=(
        "A feature's importance is its correlation with the predicted value in one set of samples, "
        "times its correlation with the observed value in a separate set."
    ),
    gradient_method=(
        "Integrated gradients, from a neutral baseline near the mean, give how much each feature "
        "raises or lowers each predicted value. Importance is the slope of that contribution on "
        "the observed value, so it sums to the slope of the predicted on the observed values."
    ),
    importance=(
        "Positive importance means that a feature moves the prediction towards the observed value, "
        "whether the feature rises or falls with it; the patterns give that direction. Importance "
        "is not causal, and includes artefacts that vary with the target, as head motion can."
    ),
    relative_label="{quantity} / largest magnitude",
    directions=("lower for higher predictions", "higher for higher predictions"),
    connections=(
        "First the importance of connections, then their pattern (Haufe et al. 2014): their "
        "correlation with the predicted value, in the model's own measure of connectivity. Red "
        "connections are higher when the prediction is higher, and blue ones lower."
    ),
    direction_figure=("Connectivity pattern", "Correlation with the predicted value"),
    frequencies=(
        "First the importance of each region's amplitude at each frequency, then its pattern: its "
        "correlation with the predicted value. Breathing, the heartbeat and head motion also "
        "shape a spectrum."
    ),
    feature_kinds=(
        "How much of the slope of the predicted on the observed values each kind of feature "
        "contributes. The total is 1 for a perfect model, and 0 for one without information."
    ),
    contribution_column="slope",
    attention_panels="for each layer",
    patterns=(
        "The pattern (Haufe et al. 2014) is the covariance of each {unit}'s {quantity} with the "
        "standardised predicted value. Red {unit}s are more active when the prediction is higher, "
        "and blue ones less active."
    ),
    weights="A weight is the change in the predicted value, in the target's unit,",
    time_courses=(
        "The change in activation per unit of the observed value, in the {fraction:.0%} of {unit}s "
        "with the highest pattern and in as many with the lowest."
    ),
    course_labels=("Highest pattern", "Lowest pattern"),
    course_columns=("highest_pattern", "lowest_pattern"),
    course_axis="Activation per unit of the target",
    removal_scores="the difference is that of the mean absolute errors (MAE), in the target's unit",
    small_test_set="Its covariances with the target are compared with",
)


def get_wording(pooled: PooledExplanation) -> Wording:
    """Return the wording for the target of `pooled`."""
    return REGRESSION if pooled.is_regression else CLASSIFICATION


def get_panel_titles(pooled: PooledExplanation) -> list[str]:
    """Return the title of each output's panel. A regression's only panel needs none."""
    return [""] if pooled.is_regression else pooled.output_names
