import re
import runpy

from detr_yaml import DETR
from tests.helpers import ROOT, write


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_options_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts/write_options.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"]()


def test_from_a_pasted_module_to_a_run(cli, shapes):
    write("eca.py", blocks("docs/own-modules.md", "python")[0])
    write("eca.yaml", blocks("docs/own-modules.md", "yaml")[0])
    cli(
        "train",
        "eca.yaml",
        f"data={shapes}",
        "pretrained=false",
        "imgsz=128",
        "epochs=1",
        "fraction=0.25",
        "plots=false",
    )
    assert DETR("runs/train/weights/best.pt", imports="eca.py").model.rows[8].conv.kernel_size == (5,)


def test_the_documented_edits_build():
    rows = DETR(write("m.yaml", blocks("docs/model-files.md", "yaml")[2]), imgsz=128).info()["rows"]
    assert [row["module"] for row in rows[8:15]] == ["CBAM", "Conv", "AIFI", "nn.Upsample", "Conv", "Concat", "C2f"]


def test_the_page_on_modules_builds():
    paper, *others = blocks("docs/modules.md", "yaml")
    assert paper.split("\n", 1)[1] in (ROOT / "models/paper.yaml").read_text("utf-8")
    plain = DETR("rtdetr-r18", imgsz=128).info()["parameters"]
    assert [DETR(write("m.yaml", text), imgsz=128).info()["parameters"] < plain for text in others] == [True, True]


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)
            headings = (
                re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE) if anchor else []
            )
            slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]  # as GitHub's
            assert not anchor or anchor in slugs, (page, anchor)


def test_the_documented_drop_ins_are_those_that_are_tested():
    for block in blocks("docs/own-modules.md", "python")[1:]:
        name, code = block.removeprefix("# ").split("\n", 1)
        assert code in (ROOT / "models" / name).read_text("utf-8")
