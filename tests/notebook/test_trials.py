"""A tuning in a real Jupyter kernel."""

TUNE = """
import time, jitcache, standin.tuning
standin.tuning.emulate()
def launch(config, y):
    time.sleep(0.3)  # A quick tuning shows no bar.
    return {"block": config["BLOCK"]}
tuned = jitcache.autotune("__global__ void add(float* y) { *y = BLOCK; }", "add", {"BLOCK": [32, 64, 128, 4096]}, launch)
tuned(jitcache.gpuarray.zeros(2, "f"))
"""


def test_a_tuning_shows_a_bar_and_then_its_trials(start_kernel):
    with start_kernel() as kernel:
        updates = kernel.run(TUNE).of("display_data", "update_display_data")
        html = kernel.run("tuned").shown("text/html")
    assert any("<progress" in (bar := each["data"].get("text/html", "")) and "tried" in bar for each in updates)
    assert (html.count("<circle"), html.count("<tr")) == (3, 5)
    assert "block.x is 4096" in html
