"""sfod's config keys. Everything but the guard is off here; recipes switch things on."""

from detectron2.config import CfgNode


def add_sfod_config(cfg: CfgNode) -> None:
    """Add the `SFOD` node to a detectron2 config."""
    cfg.SFOD = sfod = CfgNode()

    # A recipe's name or YAML file. It lies beneath the config: the config's own keys win.
    sfod.RECIPE = ""
    # The plain model that sfod's meta-architecture wraps.
    sfod.DETECTOR = "GeneralizedRCNN"
    # What builds it, if not the MODEL keys: a Hugging Face name or folder, torchvision://NAME, or a
    # LazyConfig. `--model` and `--config-file` set it.
    sfod.MODEL = ""
    # The model's class names, in the order of its outputs.
    sfod.CLASSES = []
    # Data set's class name -> the model's, or null to leave the class out.
    sfod.CLASS_MAP = CfgNode(new_allowed=True)
    # Modules or .py files to import first. Nothing else in a file makes sfod run code.
    sfod.IMPORTS = []
    # Unlabelled target images: data set names or folders. DATASETS.TRAIN is always labelled.
    sfod.TARGET = []
    # DATASETS.TRAIN holds target images, as with `--labels`. They then calibrate SFOD.TEACHERS too.
    sfod.LABELLED_TARGET = False
    # The values that become 0 and 255 in images of more than 8 bits: [black, white]. Empty: those
    # that the checkpoint records, or else those measured on the data set.
    sfod.PIXEL_RANGE = []
    # A source-free run on a detector ships its best model by a label-free score, which may be the
    # source model. False ships the last.
    sfod.GUARD = True
    # The score from which the source model's boxes are used today. The verdict's thresholds match
    # it. By default it is the model's SCORE_THRESH_TEST, if that is above 0.05.
    sfod.OPERATING_THRESHOLD = 0.5
    # What the method trains on, if it is not source-free: "source" alone, or "both".
    sfod.DATA = ""
    # The recipe that must have trained the source model, for a method that relies on one.
    sfod.PREPARATION = ""
    # Each batch holds equally many images from each of DATASETS.TRAIN.
    sfod.EQUAL_DOMAINS = False

    # Components, each a mapping of name -> arguments. `name: null` switches one off.
    sfod.LOSSES = CfgNode(new_allowed=True)
    sfod.VIEWS = CfgNode(new_allowed=True)  # applied in order to the student's images
    sfod.COMMITTEE_VIEWS = CfgNode(new_allowed=True)
    sfod.LAYERS = CfgNode(new_allowed=True)  # placed into the model
    sfod.LABELER = CfgNode(new_allowed=True)  # at most one
    sfod.IMAGE_DISCRIMINATOR = CfgNode(new_allowed=True)  # at most one
    sfod.INSTANCE_DISCRIMINATOR = CfgNode(new_allowed=True)  # at most one
    sfod.METHOD = CfgNode(new_allowed=True)  # at most one
    sfod.TEACHERS = CfgNode(new_allowed=True)  # other detectors, for the default method's labels
    sfod.HOOKS = CfgNode(new_allowed=True)  # detectron2 hooks, called in order
    sfod.BACKBONES = CfgNode(new_allowed=True)  # arguments for MODEL.BACKBONE.NAME
    sfod.DATASETS = CfgNode(new_allowed=True)  # arguments for data sets named elsewhere

    # What trains besides LAYERS: "all", "backbone" (everything but the heads), "norm" (scales
    # and shifts) or "none".
    sfod.SCOPE = "all"
    # What never trains: stages (stem, res2 to res5), "class_scores" for a detector's layers that
    # give them, or prefixes of parameter names.
    sfod.FROZEN = []
    # A factor on the learning rate of each of the backbone's stages.
    sfod.LR_FACTORS = CfgNode(dict.fromkeys(["stem", "res2", "res3", "res4", "res5"], 1.0))
    # Teacher <- EMA * teacher + (1 - EMA) * student, every EMA_PERIOD steps. The teacher is what
    # is exported. 0: no separate teacher. 1: a fixed teacher, and the student is exported.
    sfod.EMA = 0.0
    sfod.EMA_PERIOD = 1
    # Weight interpolation, as in WiSE-FT (Wortsman et al., 2022):
    # teacher = START_FRACTION · starting weights + (1 - START_FRACTION) · the student's EMA.
    sfod.START_FRACTION = 0.0
    # RoIs per image that the losses see. 0: MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE.
    sfod.ROIS = 0
    # How many COMMITTEE_VIEWS of each image a loss such as SENTRY's compares.
    sfod.COMMITTEE_SIZE = 3

    sfod.NORM = CfgNode()
    # Before training: statistics = (1 - BLEND) · source's + BLEND · target's. 1 is AdaBN.
    sfod.NORM.BLEND = 0.0
    # Normalise each training batch by its own statistics instead of the stored ones.
    sfod.NORM.BATCH_STATISTICS = True
    # With no usable statistics in the model, stop instead of going on without them.
    sfod.NORM.REQUIRED = False
    # How many calibration images give norm statistics, centroids or a mean image.
    sfod.SURVEY_IMAGES = 200

    # "sgd" or "adamw". SOLVER holds the learning rate, momentum, decay, schedule and clipping.
    sfod.OPTIMIZER = "sgd"
    # Above 0, LAYERS and the losses' own layers, such as discriminators, get their own Adam, with
    # this learning rate.
    sfod.LOSS_LR = 0.0
    # Above 0, a run on few images takes fewer steps than SOLVER.MAX_ITER: this many passes over
    # them, but at least 400 images in all. A MAX_ITER that is given after it switches it off.
    sfod.EPOCHS = 0.0
    # For a run n times as long as the recipe's: BASE_LR / √n and EMA^(1/n), unless they are given.
    # It then sees more images, but moves no further from its starting weights.
    sfod.STRETCH = False
    # Each step's SOLVER.IMS_PER_BATCH images go through in this many parts, to save memory.
    # A step that runs out of GPU memory takes more parts by itself, where its losses allow that.
    # So does a detector without features on a CPU, if its images are large.
    sfod.ACCUMULATE = 1
    # Of training and labelling: "float32", "bfloat16" or "float16". "auto" is bfloat16 where the
    # hardware has it, and float16 on an older GPU with tensor cores.
    sfod.PRECISION = "auto"
    # False runs only the kernels of PyTorch and the model's library, and none of sfod's own.
    sfod.FAST_KERNELS = True
    # Above 0, the model is also exported every this many steps, as model_<step>.pth.
    sfod.KEEP_PERIOD = 0
    # Online, the steps on a batch before it is predicted. 0: one step, after predicting.
    sfod.ONLINE_STEPS = 0

    # The model that META_ARCHITECTURE "TimmClassifier" builds.
    sfod.CLASSIFIER = CfgNode()
    sfod.CLASSIFIER.NAME = "resnet18"
    sfod.CLASSIFIER.NUM_CLASSES = 1000
