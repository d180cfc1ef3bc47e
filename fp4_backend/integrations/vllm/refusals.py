"""The wording of refusals, which the engines share."""

from fp4_backend.integrations.shared.refusals import refusal, refuse

__all__ = ["refusal", "refuse"]
