"""What a router keeps of the checkpoints that it has read."""

import shutil
import weakref

from common.cluster.settings import ModelSettings, RouterSettings
from router_svc.models.checkpoints import Checkpoints
from router_svc.preprocess.served_model import load_served_model
from tests.tiny_models import save_tiny_llama


def test_equal_tokenizers_are_read_once_and_replaced_ones_are_freed(tmp_path):
    settings = ModelSettings(str(origin := save_tiny_llama(tmp_path / "first"))), RouterSettings()
    checkpoints = Checkpoints(*settings, first := load_served_model(*settings))

    def read(name, template=""):
        folder = shutil.copytree(origin, tmp_path / name)
        if template:
            (folder / "chat_template.jinja").write_text(template)
        return checkpoints.read(checkpoints.locate(str(folder), "", None))

    assert read("same") is first
    changed = read("changed", "one")
    assert changed.text_digest != first.text_digest and read("again", "one") is changed
    vocabulary = weakref.ref(changed.vocabulary)
    del changed
    assert read("second", "two").text_digest != read("third", "three").text_digest
    assert vocabulary() is None
