"""Every setting, once. The command line, YAML files, sweeps and `run.json` all derive from these classes.

Only the standard library is imported, so `methods` needs nothing but PyTorch and `wsod --help` is quick.
"""

from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, get_args

Rival = Literal[
    "grad-cam", "layer-cam", "ts-cam", "re-attention", "dog", "sliding-window", "sam-size", "sam-classifier", "maskcut"
]
MethodName = Literal["gaussian", "cam-sam", "faster-rcnn", "mask-rcnn", "dense", Rival]
AnnotationMode = Literal["presence", "points", "boxes", "tags"]
ExportFormat = Literal["coco", "voc", "yolo", "csv", "star", "cryosparc", "box", "cbox", "topaz", "napari"]
GAUSSIAN = ("gaussian",)
PARTICLES = GAUSSIAN + get_args(Rival)
COMPARED = ("default", "paper", *get_args(Rival), "grad-cam-vit", "layer-cam-vit")  # by `wsod benchmark`
CAMS = ("grad-cam", "layer-cam", "ts-cam", "re-attention")
SAM_EVERYWHERE = ("sam-size", "sam-classifier")
ON_PATCH_CLASSIFIER = (*CAMS, "sliding-window", "sam-classifier")
PHOTOS = ("cam-sam",)
DETECTORS = ("faster-rcnn", "mask-rcnn", "dense")
DENSE = ("dense",)
RESNET, DEIT = "resnet50.a1_in1k", "deit_small_patch16_224.fb_in1k"


def setting(
    default: Any, about: str, methods: tuple[str, ...] = (), fit: bool = False, paper: bool = False, **bounds: float
) -> Any:
    """methods: those that read it, or () for all. fit: it shapes the model, so `--model` cannot change it.

    paper: of a method that has two presets, only the paper's reads it.
    """
    return field(default=default, metadata={"about": about, "methods": methods, "fit": fit, "paper": paper, **bounds})


@dataclass(frozen=True)
class Settings:
    """What decides a run's labels."""

    method: MethodName = setting("gaussian", "The labeller; by default the model's, or the table's.", fit=True)
    preset: Literal["default", "paper"] = setting("default", "Our best, or the method as published.", fit=True)
    seed: int = setting(0, "Seeds the fit and the --limit sample.", ge=0, lt=2**31)
    backbone: str = setting("resnet18.a1_in1k", "A timm model name.", fit=True)
    steps: int = setting(600, "Training steps; later stages scale with it.", fit=True, ge=1)
    precision: Literal["auto", "fp32"] = setting("auto", "auto takes bf16 where the hardware has it.")
    min_score: float = setting(0.02, "Objects below this score are not stored.", gt=0, lt=1)
    score_threshold: float | None = setting(None, "The score from which objects count; else fitted.", ge=0, le=1)
    pixel_size: str | None = setting(None, "Replaces the files' own, such as 0.83A or 1.2nm.")
    stack: Literal["slices", "sum"] | None = setting(None, "Label each frame of a stack, or their sum.")

    diameter: str | None = setting(
        None, "The particle's size, such as 80nm, 250A or 64px; or auto.", PARTICLES + DETECTORS
    )
    name: str = setting("particle", "The particle's class name.", PARTICLES + DETECTORS, min_length=1)
    min_distance: float = setting(
        0.45, "The least distance between picks, in diameters.", PARTICLES + DETECTORS, gt=0, le=10
    )
    self_training_rounds: int = setting(1, "Refits to the labeller's own picks.", GAUSSIAN, fit=True, ge=0)
    views: int = setting(1, "Flips and turns to average the CAM over.", GAUSSIAN + DENSE, ge=1, le=8)
    sigma_max: float = setting(1.0, "The Gaussian mask's first sigma, in radii.", GAUSSIAN, gt=0)
    sigma_min: float = setting(0.5, "The Gaussian mask's last sigma, in radii.", GAUSSIAN, gt=0)
    iterations: int = setting(2, "Steps of Gaussian-mask optimisation.", GAUSSIAN, ge=0)
    step_size: float = setting(0.003, "The optimiser's rate, for coordinates from -1 to 1.", GAUSSIAN, gt=0)
    start: Literal["grad-cam", "random", "selective-search"] = setting(
        "grad-cam", "Where a mask starts.", GAUSSIAN, paper=True
    )
    fill: Literal["mean", "zero", "background"] = setting("mean", "What replaces masked pixels.", GAUSSIAN, paper=True)
    objective: Literal["logit", "score"] = setting("logit", "What a mask's walk maximises.", GAUSSIAN, paper=True)
    scoring: Literal["others-masked", "alone"] = setting(
        "others-masked", "Score a find with the other finds masked, or all else.", GAUSSIAN, paper=True
    )
    gaussian: Literal["normalised", "plain"] = setting(
        "normalised", "The mask's height: by equation 1, or always 1.", GAUSSIAN, paper=True
    )
    stop_threshold: float = setting(
        0.01, "Leave a patch below this score.", GAUSSIAN + ON_PATCH_CLASSIFIER, paper=True, gt=0, lt=1
    )
    max_per_patch: int = setting(20, "The most particles in a patch.", (*GAUSSIAN, "maskcut"), paper=True, ge=1)
    size_tolerance: float = setting(
        1.0, "Keep regions whose size is off by at most this many diameters.", (*CAMS, *SAM_EVERYWHERE, "maskcut"), gt=0
    )
    attention_share: float = setting(
        0.15, "Look again at the tokens that hold this much attention.", ("re-attention",), gt=0, le=1
    )
    window_step: float = setting(0.125, "Between windows, in radii.", ("sliding-window",), gt=0, le=2)

    masks: bool = setting(False, "Outline each pick with SAM, and measure its diameter.", PARTICLES + DENSE)
    sam: str = setting(
        "facebook/sam2.1-hiera-tiny", "A hub name, or an original .pth checkpoint.", PARTICLES + DENSE + PHOTOS
    )
    fine_tune: bool = setting(False, "Fine-tune the backbone on all classes at once.", PHOTOS, fit=True)
    class_threshold: float = setting(0.1, "Without tags, look for classes this likely.", PHOTOS, ge=0, le=1)
    cam_threshold: float = setting(0.55, "The CAM's level from which it shows an object.", PHOTOS + CAMS, gt=0, lt=1)
    max_prompts: int = setting(8, "The most prompts for one class in one photo.", PHOTOS, ge=1)
    max_overlap: float = setting(0.5, "The IoU from which two boxes are duplicates.", PHOTOS, gt=0, le=1)
    refine: Literal["none", "confidence", "idnr"] = setting("none", "How noisy boxes are rejected.", PHOTOS)
    min_clean: float | None = setting(
        None, "Reject boxes less likely clean; else 0.3, or 0.8 for confidence.", PHOTOS, ge=0, le=1
    )
    cam: Literal["grad-cam++", "grad-cam", "cam"] = setting("grad-cam++", "The kind of CAM.", PHOTOS, paper=True)
    grid_spacing: int = setting(15, "Pixels between prompts.", PHOTOS, paper=True, ge=1)

    targets: Literal["soft", "hard"] = setting(
        "soft", "Learn each box's score, or boxes above the threshold.", DETECTORS, fit=True
    )
    truth_only: bool = setting(False, "Leave out the images that --truth does not cover.", DETECTORS, fit=True)
    rounds: int = setting(1, "Fits; each later one learns from the last one's labels.", DETECTORS, fit=True, ge=1)
    learning_rate: float = setting(1e-3, "AdamW's peak rate.", DETECTORS, fit=True, gt=0)
    train_batch: int | None = setting(
        None, "Views per worker and step; else by the detector.", DETECTORS, fit=True, ge=1
    )
    workers: int = setting(1, "Training workers; each takes a GPU where there are any.", DETECTORS, fit=True, ge=1)

    @property
    def sam_checkpoint(self) -> bool:
        """Whether SAM is used, and comes from a file."""
        return (self.masks or self.method in PHOTOS + SAM_EVERYWHERE) and self.sam.lower().endswith((".pth", ".pt"))

    @property
    def is_quick(self) -> bool:
        """Whether an image takes a fraction of a second."""
        return self.preset == "default" and self.method in ("gaussian", "dense", "dog") and not self.masks

    def as_dict(self) -> dict[str, Any]:
        """The settings that this method reads."""
        return {each.name: getattr(self, each.name) for each in fields(self) if applies(each, self.method)}


@dataclass(frozen=True)
class Resources:
    """Where a job runs. None of these changes its result, so a resumed job may choose others."""

    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto takes GPUs if the cluster has or can start any.")
    max_actors: int | None = setting(None, "The most labelling actors at a time.", ge=1)
    actors_per_gpu: int = setting(2, "Actors that share one GPU.", ge=1, le=64)
    batch_size: int = setting(8, "Images that an actor labels together.", ge=1)


_PATCHWISE = {"backbone": RESNET, "steps": 300, "min_distance": 0.7, "min_score": 0.01}

# Where a method or preset departs from the defaults above.
PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("gaussian", "default"): {"min_score": 0.01},
    ("gaussian", "paper"): _PATCHWISE | {"sigma_max": 3.0, "iterations": 200, "step_size": 0.002},
    ("grad-cam", "default"): _PATCHWISE | {"cam_threshold": 0.7},
    ("layer-cam", "default"): _PATCHWISE | {"cam_threshold": 0.7},
    ("ts-cam", "default"): _PATCHWISE | {"backbone": DEIT, "cam_threshold": 0.5},
    ("re-attention", "default"): _PATCHWISE | {"backbone": DEIT, "cam_threshold": 0.5},
    ("dog", "default"): {"min_distance": 0.7},
    ("sliding-window", "default"): _PATCHWISE,
    ("sam-size", "default"): _PATCHWISE | {"size_tolerance": 0.3},
    ("sam-classifier", "default"): _PATCHWISE | {"size_tolerance": 0.3},
    ("maskcut", "default"): _PATCHWISE | {"backbone": "vit_small_patch16_224.dino", "max_per_patch": 3},
    ("cam-sam", "default"): {"backbone": "vit_small_patch14_reg4_dinov2.lvd142m", "steps": 400, "min_score": 0.1},
    ("cam-sam", "paper"): {
        "backbone": RESNET,
        "steps": 400,
        "sam": "facebook/sam-vit-base",
        "cam_threshold": 0.5,
        "class_threshold": 0.5,
        "refine": "idnr",
    },
    ("faster-rcnn", "default"): {"steps": 500},
    ("mask-rcnn", "default"): {"steps": 500},
    ("dense", "default"): {"steps": 1200, "learning_rate": 3e-3},
}


def applies(option: Field[Any], method: str) -> bool:
    return not option.metadata["methods"] or method in option.metadata["methods"]


def needs_paper_preset(option: Field[Any], settings: Settings) -> bool:
    return option.metadata["paper"] and settings.preset != "paper" and (settings.method, "paper") in PRESETS
