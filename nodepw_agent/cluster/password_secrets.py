"""Moved to model.py."""

from nodepw_agent.cluster.model import DISTROS as DISTROS
from nodepw_agent.cluster.model import NAMESPACE as NAMESPACE
from nodepw_agent.cluster.model import PasswordSecret as PasswordSecret
from nodepw_agent.cluster.model import SecretName as SecretName
from nodepw_agent.cluster.model import blocking_webhook as blocking_webhook
from nodepw_agent.cluster.model import fetch_all_secrets as fetch_all
from nodepw_agent.cluster.model import fetch_secrets_of as fetch_for
from nodepw_agent.cluster.model import list_secret_names as list_names
from nodepw_agent.cluster.model import parse_name as parse_name
from nodepw_agent.cluster.model import rehearse_create as rehearse_create

__all__ = [
    "DISTROS",
    "NAMESPACE",
    "PasswordSecret",
    "SecretName",
    "blocking_webhook",
    "fetch_all",
    "fetch_for",
    "list_names",
    "parse_name",
    "rehearse_create",
]
