"""What goes wrong between labels and images must be refused, or counted in the summary."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from yolo_runtime import YoloError
from yolov3 import load_dataset
from yolov3.data.formats import recognise
from yolov3.data.holdout import share_witnessed

BOX = "0 .5 .5 .5 .5\n"


def write(root, files):
    """A name's value is its text, or None for a 40 x 20 picture."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new("L", (40, 20)).save(root / name)
        else:
            (root / name).write_text(text)
    return root


def labelled(*stems, text=BOX):
    return {stem + suffix: content for stem in stems for suffix, content in ((".jpg", None), (".txt", text))}


def voc(box=(4, 2, 20, 10), size=(40, 20)):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
    stated = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>{stated}<object><name>nut</name><bndbox>{corners}</bndbox></object></annotation>"


def coco(*file_names, left=4):
    images = [{"id": n, "file_name": name} for n, name in enumerate(file_names)]
    annotations = [{"image_id": n, "category_id": 1, "bbox": [left, 2, 16, 8]} for n in range(len(images))]
    return json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "nut"}]})


def paths(dataset):
    return {split: [dataset.short_path(one.path) for one in samples] for split, samples in dataset.splits.items()}


REFUSED = {
    "a tie": ({"xml/1.xml": voc(), "a/1.jpg": None, "b/1.jpg": None}, r"could be .*a/1.jpg or .*b/1.jpg"),
    "two formats of one image": ({"1.xml": voc(), "1.jpg": None, "1.png": None}, r"could be .*1.jpg or .*1.png"),
    "two labels as near": ({"a/1.xml": voc(), "b/1.xml": voc(), "1.jpg": None}, r"both .*a/1.xml and .*b/1.xml"),
    "another camera's, VOC": ({"camA/1.xml": voc(), "camA/2.jpg": None, "camB/1.jpg": None}, "no image at 1"),
    "another camera's, COCO": (
        {"a.json": coco("camA/1.jpg"), "camA/2.jpg": None, "camB/1.jpg": None},
        "no image at camA/1.jpg",
    ),
    "a camera's folder is gone": ({"a.json": coco("camB/1.jpg", "camA/1.jpg"), "camB/1.jpg": None}, "both listed"),
    "another split's": ({"val.json": coco("1.jpg"), "val/2.jpg": None, "train/1.jpg": None}, "no image at 1.jpg"),
    "a split's folder is gone": (
        {"train.json": coco("1.jpg"), "val.json": coco("1.jpg", left=9), "train/1.jpg": None},
        "val.json.*train.json.*other boxes",
    ),
    "a neighbour's, COCO": ({"val.json": coco("1.jpg"), "../val/1.jpg": None, "../1.jpg": None}, "--images"),
    "a neighbour's, YOLO": (
        {"data.yaml": "train: pics/train\nnames: [nut]", **labelled("../pics/train/1")},
        "nothing at train",
    ),
    "a neighbour's, Darknet": (
        {"a.data": "train=train.txt", "train.txt": "pics/1.jpg", **labelled("../pics/1")},
        "no image at pics/1.jpg",
    ),
    "two exports": (
        {f"{n}/data.yaml": "train: .\nnames: [nut]" for n in "ab"} | labelled("a/1", "b/1"),
        "a/data.yaml and .*b/data.yaml",
    ),
    "labels alone": ({"1.txt": BOX}, "--images"),
    "only damaged images": ({"1.jpg": "text", "1.txt": BOX}, r"not an image in a known format\): 1.jpg"),
    "a cut COCO file": ({"a.json": coco("1.jpg")[:45], "1.jpg": None}, "not valid JSON"),
    "one id for two images": ({"a.json": coco("1.jpg", "2.jpg").replace('"id": 0', '"id": 1')}, "two images have"),
    "keypoints": ({"data.yaml": "train: .\nkpt_shape: [2, 2]\nnames: [nut]"}, "keypoints"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_paired_for_sure_is_refused(tmp_path, case):
    files, message = REFUSED[case]
    (tmp_path / "set").mkdir()
    with pytest.raises(YoloError, match=message):
        load_dataset(write(tmp_path / "set", files))


REMARKED = {
    "a box off the image": (labelled("2", text=BOX + "0 1.3 1.6 .3 .3"), "1 box dropped, .*: 2.jpg", 2),
    "a negative centre": (labelled("2", text="0 -.1 .5 .3 .2"), "1 box clipped, .*: 2.jpg", 2),
    "a damaged image": ({"2.jpg": "text", "2.txt": BOX}, r"1 image left out \(not an image.*: 2.jpg", 1),
    "LabelMe": ({"2.jpg": None, "2.json": '{"shapes": [{"points": []}]}'}, "1 image left out, .*format.*: 2.jpg", 1),
    "a CSV": ({"b/2.jpg": None, "b/all.csv": "filename,xmin\n2.jpg,4"}, "1 image left out, .*format.*: b/2.jpg", 1),
    "a photo's own JSON": ({"2.jpg": None, "2.json": '{"title": "2.jpg"}'}, "1 image taken as background.*: 2.jpg", 2),
    "a label with no image": ({"camA/7.txt": BOX}, "1 file of labels not read: camA/7.txt", 1),
    "another folder's label": ({"camB/1.jpg": None}, "1 image taken as background.*: camB/1.jpg", 2),
    "a list of some": (labelled("2") | {"train.txt": "2.jpg"}, "1 image left out, not being in .*: 1.jpg", 1),
    "a list that reaches out": (
        labelled("../out/2") | {"train.txt": "1.jpg\n../out/2.jpg"},
        "1 image read from outside .*out/2.jpg",
        2,
    ),
    "Roboflow's missing split": (
        labelled("train/3", "../valid/2") | {"data.yaml": "train: [../train, .]\nval: ../valid\nnames: [nut]"},
        "1 split left out.*: valid",
        2,
    ),
    "a missing split that ends as another does": (
        labelled("images/2") | {"data.yaml": "train: [/old/a/images, .]\nval: /old/b/images\nnames: [nut]"},
        "1 split left out.*: /old/b/images",
        2,
    ),
    "a list with no train.txt": ({"val.txt": "1.jpg"}, "1 file of labels not read: val.txt", 1),
    "an old copy of the labels": ({"1.xml": voc(), "old/1.xml": voc()}, "1 file not read, .*: old/1.xml", 1),
    "YOLO labels among VOC's": ({"2.jpg": None, "2.xml": voc()}, "1 image left out, .*Pascal VOC.*: 1.jpg", 1),
}


@pytest.mark.parametrize("case", REMARKED)
def test_what_is_left_out_or_changed_is_counted_and_named(tmp_path, case):
    files, remark, images = REMARKED[case]
    dataset = load_dataset(write(tmp_path / "set", labelled("1") | files))
    pytest.LineMatcher(dataset.summary()).re_match_lines([f"  {remark}$"])
    assert len(dataset.split("all")) == images


@pytest.mark.parametrize(
    "folders",
    [
        {"test_tube": "train", "beaker": "train"},
        {"train": "train", "val": "val", "test_tube": "train"},
        {"train/test_tube": "train", "val/train": "val", "val/bus": "val"},
        {"birds_train": "train", "birds_val": "val", "birds_test": "test"},
        {"train_day": "train", "val_night": "val", "test-dev2017": "test"},
        {"test/Training Set": "train", "test/valset": "val"},
        {"valid_tickets": "train", "other_tickets": "train"},
    ],
    ids=lambda folders: " ".join(folders),
)
def test_a_folder_is_a_split_only_where_its_name_means_one(tmp_path, folders):
    dataset = load_dataset(write(tmp_path, labelled(*(f"{folder}/1" for folder in folders))))
    assert {path[: -len("/1.jpg")]: split for split, found in paths(dataset).items() for path in found} == folders


def test_files_that_split_one_folder_of_images_anew_are_read(tmp_path):
    files = {"train.json": coco("1.jpg"), "val.json": coco("2.jpg"), "train2017/1.jpg": None, "train2017/2.jpg": None}
    assert paths(load_dataset(write(tmp_path, files))) == {"train": ["train2017/1.jpg"], "val": ["train2017/2.jpg"]}


def test_each_folder_s_numbers_follow_its_own_names_file(tmp_path):
    names = {"train/classes.txt": "nut\nbolt", "test/classes.txt": "washer\nnut", "val/classes.txt": "bolt\nnut"}
    dataset = load_dataset(write(tmp_path, labelled("train/1", "val/1", "test/1") | names))
    assert dataset.names == ("nut", "bolt", "washer")
    assert [dataset.split(name)[0].class_ids.tolist() for name in ("train", "val", "test")] == [[0], [1], [2]]


def test_a_polygon_becomes_its_bounding_box(tmp_path):
    (sample,) = load_dataset(write(tmp_path, labelled("1", text="0 .25 .5 .5 .25 .75 1"))).split("all")
    assert sample.boxes.tolist() == [[10, 5, 30, 20]]


def test_captions_and_a_run_s_pictures_are_not_data(tmp_path):
    assert not recognise(write(tmp_path / "photos", labelled("1", text="a bird, 2 wings")))
    run = {"run/model.cfg": "", "run/settings.json": "{}", "run/curves.png": None}
    assert paths(load_dataset(write(tmp_path / "set", labelled("1") | run))) == {"train": ["1.jpg"]}


@pytest.mark.parametrize("others_upright", [False, True])
def test_labels_for_the_stored_orientation_are_turned_with_the_photo(tmp_path, others_upright):
    """A half turn leaves the size as it was, so it follows the other photos, unless they disagree."""
    stored = Image.new("L", (40, 20))
    stored.paste(255, (4, 2, 20, 10))
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        stored.save(tmp_path / f"{orientation}.png", exif=exif)
        with Image.open(tmp_path / f"{orientation}.png") as image:
            upright = ImageOps.exif_transpose(image)
        shown = upright if others_upright and orientation != 6 else stored
        (tmp_path / f"{orientation}.xml").write_text(voc(shown.getbbox(), shown.size))
    for sample in load_dataset(tmp_path).split("all"):
        with Image.open(sample.path) as image:
            assert sample.boxes.tolist() == [list(ImageOps.exif_transpose(image).getbbox())]


def stems(dataset, split):
    return {sample.path.stem for sample in dataset.split(split)}


def test_no_trained_image_is_held_out_after_images_are_added_or_the_folder_moves(tmp_path):
    before = load_dataset(write(tmp_path / "a", labelled(*map(str, range(300)))))
    record = json.loads(json.dumps(before.trained_on()))
    shutil.move(tmp_path / "a", tmp_path / "b")
    after = load_dataset(write(tmp_path / "b", labelled(*map(str, range(300, 330)))))
    assert 15 < len(stems(before, "val")) < 45
    assert stems(before, "val") <= stems(after, "val") and stems(before, "train") <= stems(after, "train")
    assert share_witnessed(record, [sample.path for sample in after.split("all")]) == 1
    assert record["held_out"] == "hash" and len(json.dumps(record)) < 1000

    for sample in after.split("all"):  # other pictures under the same names
        Image.fromarray(np.full((20, 40), 99, np.uint8)).save(sample.path)
    assert share_witnessed(record, [sample.path for sample in after.split("all")]) == 0


@pytest.mark.parametrize(
    "files",
    [
        labelled("0", "1"),
        labelled("0", "1") | labelled(*"abcdefghijklmnopqrst", text=""),
        labelled("a/0", "b/0", "c/0"),
    ],
    ids=["two images", "two with boxes", "one name"],
)
def test_the_smallest_sets_have_boxes_on_both_sides(tmp_path, files):
    dataset = load_dataset(write(tmp_path, files))
    assert dataset.class_counts("train").any() and dataset.class_counts("val").any()


def test_roboflow_s_copies_of_one_photo_stay_on_one_side(tmp_path):
    copies = (f"{photo}_jpg.rf.{100 * photo + copy:032x}" for photo in range(40) for copy in range(3))
    dataset = load_dataset(write(tmp_path, labelled(*copies)))
    training, validation = ({stem.partition("_")[0] for stem in stems(dataset, name)} for name in ("train", "val"))
    assert validation and not training & validation
