"""The coded concepts of the objects' structure. Those of measures and segments belong to the analyzers.

pydicom's dictionary of codes is too slow to load, so they are written out here and a test checks them.
"""

from analyzers.results import PRIVATE_SCHEME, Code

MEASUREMENT_REPORT = Code("126000", "DCM", "Imaging Measurement Report")
LANGUAGE = Code("121049", "DCM", "Language of Content Item and Descendants")
ENGLISH = Code("en", "RFC5646", "English")
PROCEDURE_REPORTED = Code("121058", "DCM", "Procedure reported")
CT = Code("25045-6", "LN", "CT unspecified body region")
IMAGING = Code("363679005", "SCT", "Imaging procedure")  # older validators reject CID 100's code for XR

OBSERVER_TYPE = Code("121005", "DCM", "Observer Type")
DEVICE = Code("121007", "DCM", "Device")
DEVICE_UID = Code("121012", "DCM", "Device Observer UID")
DEVICE_MANUFACTURER = Code("121014", "DCM", "Device Observer Manufacturer")
DEVICE_MODEL = Code("121015", "DCM", "Device Observer Model Name")
PROCESSING_EQUIPMENT = Code("109102", "DCM", "Processing Equipment")
ALGORITHM_NAME = Code("111001", "DCM", "Algorithm Name")
ALGORITHM_VERSION = Code("111003", "DCM", "Algorithm Version")
ALGORITHM_PARAMETERS = Code("111002", "DCM", "Algorithm Parameters")

QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
SUMMARY = Code("55112-7", "LN", "Summary")
COMMENT = Code("121106", "DCM", "Comment")
WARNING = Code("WARNING", PRIVATE_SCHEME, "Warning")
LIFTED_LIMIT = Code("LIMIT-LIFTED", PRIVATE_SCHEME, "Caveat on the acquisition")
REPLACEMENT = Code("REPLACEMENT", PRIVATE_SCHEME, "Replacement")
DISCLAIMER = Code("DISCLAIMER", PRIVATE_SCHEME, "Disclaimer")

IMAGING_MEASUREMENTS = Code("126010", "DCM", "Imaging Measurements")
MEASUREMENT_GROUP = Code("125007", "DCM", "Measurement Group")
TRACKING_ID = Code("112039", "DCM", "Tracking Identifier")
TRACKING_UID = Code("112040", "DCM", "Tracking Unique Identifier")
FINDING = Code("121071", "DCM", "Finding")
FINDING_SITE = Code("363698007", "SCT", "Finding Site")
LATERALITY = Code("272741003", "SCT", "Laterality")
REFERENCED_SEGMENT = Code("121191", "DCM", "Referenced Segment")
SOURCE_SERIES = Code("121232", "DCM", "Source series for segmentation")
DERIVATION = Code("121401", "DCM", "Derivation")
SOURCE_OF_MEASUREMENT = Code("121112", "DCM", "Source of Measurement")

PRIOR_STUDY = Code("111424", "DCM", "Comparison to previous studies")
CHANGE = Code("CHANGE", PRIVATE_SCHEME, "Change in lung density beyond repeatability")

SCORE = Code("SCORE", PRIVATE_SCHEME, "Score of a validated model")
RESEARCH_SCORE = Code("RESEARCH-SCORE", PRIVATE_SCHEME, "Research score, not for diagnosis")
CUTOFF = Code("CUT-OFF", PRIVATE_SCHEME, "Cut-off")
SENSITIVITY = Code("111088", "DCM", "Case Sensitivity")
SPECIFICITY = Code("111090", "DCM", "Case Specificity")
PRESENT = Code("52101004", "SCT", "Present")
ABSENT = Code("272519000", "SCT", "Absent")
UNDETERMINED = Code("373068000", "SCT", "Undetermined")  # with the two above, CID 240
MODEL_BASIS = Code("MODEL-BASIS", PRIVATE_SCHEME, "Basis of the model")
CAVEAT = Code("CAVEAT", PRIVATE_SCHEME, "Caveat")
VISUAL_EXPLANATION = Code("130401", "DCM", "Visual explanation")
GRAD_CAM = Code("130403", "DCM", "Gradient-weighted class activation")
FROM_0_TO_1 = Code("{0:1}", "UCUM", "range: 0:1")  # PS3.16 7.2.2. With "1", a viewer prints 0.85 as "0.85 1"
PERCENT = Code("%", "UCUM", "percent")

REJECTED_FOR_QUALITY = Code("113001", "DCM", "Rejected for Quality Reasons")
REJECTED_FOR_SAFETY = Code("113037", "DCM", "Rejected for Patient Safety Reasons")
WRONG_WORKLIST_ENTRY = Code("113038", "DCM", "Incorrect Modality Worklist Entry")
KEY_OBJECT_DESCRIPTION = Code("113012", "DCM", "Key Object Description")

SEGMENTATION = Code("113076", "DCM", "Segmentation")
SOURCE_IMAGE = Code("121322", "DCM", "Source image for image processing operation")
