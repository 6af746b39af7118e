from brain_decoding.api.classifier import BrainClassifier as BrainClassifier
from brain_decoding.api.regressor import BrainRegressor as BrainRegressor
from brain_decoding.data.datamodule import BrainDataModule as BrainDataModule
from brain_decoding.errors import InputError as InputError

__version__: str
