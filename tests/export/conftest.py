import pytest

from disco_py.export.site import export_model
from disco_py.model.build import build_model
from disco_py.task.schema import ModelSpec


@pytest.fixture(scope="session")
def nano(tokenizer):
    return build_model(ModelSpec(preset="gpt-nano", context_length=2, dropout=0.1), tokenizer)


@pytest.fixture(scope="session")
def exported(nano, tmp_path_factory):
    return export_model(nano, tmp_path_factory.mktemp("run") / "web")
