"""The vectors by which labels, outliers and sources are judged."""

from dfisher.config.settings import ChannelSettings, Settings
from dfisher.features.networks import Network


def list_analysis_channels(settings: Settings) -> dict[str, ChannelSettings]:
    """Return the channels of vectors, with a network's pooled features for its Fisher vectors.

    Pooled features predict fine-tuning better, and are short enough for an exact ridge at any
    size. They are stored beside the Fisher vectors, from the same pass through the network.
    """
    channels = {}
    for name, channel in sorted(settings.channels.items()):
        if channel.encoded_as == "fisher" and isinstance(channel.build_descriptor(), Network):
            channels[f"{name}:pooled"] = ChannelSettings(**channel.description, encoding="pooled")
        elif not channel.is_histogram:
            channels[name] = channel
    return channels
