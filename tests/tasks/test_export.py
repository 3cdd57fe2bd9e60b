from tests.offline import run_offline


def test_built_in_models_as_onnx(lan):
    run_offline(lan, "tasks/offline_export.py")
