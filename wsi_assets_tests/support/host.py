"""Drive definitions as a Dagster instance would, without a daemon."""

import dagster as dg


def tick(definitions, sensor, instance, cursor=None):
    context = dg.build_sensor_context(instance=instance, sensor_name=sensor, cursor=cursor)
    return definitions.resolve_sensor_def(sensor)(context)


def check_of(instance, asset, name):
    """Return the check's latest result, or None if it has none."""
    record = instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(dg.AssetKey(asset.split("/")), name))
    return record and record.evaluation


def materialise(definitions, instance, assets, first, last=None, **options):
    ends = {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last}
    return definitions.resolve_implicit_global_asset_job_def().execute_in_process(
        instance=instance,
        asset_selection=[dg.AssetKey(asset.split("/")) for asset in assets],
        tags=ends if last else {"dagster/partition": first},
        **options,
    )
