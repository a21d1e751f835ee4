"""What an update gives away: reconstruction and inference attacks, against each defence."""

from fedledger.lab.leakage import membership, properties, prototypes, reconstruction
from fedledger.lab.leakage.simulator import PrivacyAttack

PRIVACY_ATTACKS: dict[str, type[PrivacyAttack]] = {
    "dlg": reconstruction.Dlg,
    "idlg": reconstruction.Idlg,
    "inverting-gradients": reconstruction.InvertingGradients,
    "loss-threshold": membership.LossThreshold,
    "shadow-models": membership.ShadowModels,
    "lira": membership.Lira,
    "white-box": membership.WhiteBox,
    "active-white-box": membership.ActiveWhiteBox,
    "property": properties.PropertyInference,
    "gan": prototypes.ParticipantGan,
}
SNOOPS = PRIVACY_ATTACKS
