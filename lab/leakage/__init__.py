"""What an update gives away: reconstruction and inference attacks, against each defence."""

from fedledger.lab.leakage import membership, properties, prototypes, reconstruction
from fedledger.lab.leakage.simulator import PrivacyAttack

PRIVACY_ATTACKS: dict[str, type[PrivacyAttack]] = {
    "dlg": reconstruction.Dlg,
    "idlg": reconstruction.Idlg,
    "inverting-gradients": reconstruction.InvertingGradients,
    "loss-threshold": membership.LossThreshold,
    "label-only": membership.LabelOnly,
    "gan-aided": membership.GanAided,
    "shadow-models": membership.ShadowModels,
    "lira": membership.Lira,
    "white-box": membership.WhiteBox,
    "active-white-box": membership.ActiveWhiteBox,
    "property": properties.PropertyInference,
    "active-property": properties.ActivePropertyInference,
    "gan": prototypes.ParticipantGan,
    "server-gan": prototypes.ServerGan,
    "model-inversion": prototypes.ModelInversion,
}
