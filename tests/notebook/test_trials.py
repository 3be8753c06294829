"""A tuning in a real Jupyter kernel."""

TUNE = """
import time
def launch(config, y):
    time.sleep(0.3)  # A quick tuning shows no bar.
    return {"block": config["BLOCK"]}
tuned = jitcache.autotune("__global__ void k(float* y) { *y = BLOCK; }", "k", {"BLOCK": [32, 64, 128, 4096]}, launch)
tuned(jitcache.gpuarray.zeros(1, "f"))
"""


def test_a_tuning_shows_a_bar_and_then_its_trials(kernel):
    updates = kernel.run(TUNE).of("display_data", "update_display_data")
    assert any("<progress" in (html := each["data"].get("text/html", "")) and "tried" in html for each in updates)
    html = kernel.run("tuned").shown("text/html")
    assert (html.count("<circle"), html.count("<tr")) == (3, 5)
    assert "block.x is 4096" in html
