"""Ask a served study what Dagster's UI asks it, through GraphQL."""

from typing import NamedTuple

import httpx

from wsi_assets_tests.support.processes import wait_for

_ENTRIES = """metadataEntries { label
  ... on TextMetadataEntry { text } ... on FloatMetadataEntry { floatValue } ... on IntMetadataEntry { intValue }
  ... on BoolMetadataEntry { boolValue } ... on PathMetadataEntry { path } ... on MarkdownMetadataEntry { mdStr }
  ... on UrlMetadataEntry { url } ... on TableMetadataEntry { table { records } } }"""
_RUNS = "{ runsOrError { ... on Runs { results { id status jobName assetSelection { path } tags { key value } } } } }"
_LAUNCH = """mutation($run: ExecutionParams!) {
  launchRun(executionParams: $run) { __typename ... on LaunchRunSuccess { run { id } } } }"""
_LOCATION = {"repositoryLocationName": "wsi_assets.defs.location", "repositoryName": "__repository__"}


class Check(NamedTuple):
    status: str | None
    description: str | None
    metadata: dict


class Run(NamedTuple):
    id: str
    status: str
    job: str
    assets: set[str]
    tags: dict[str, str]


def key_of(asset):
    return {"path": asset.split("/")}


def _name(key):
    return "/".join(key["path"])


def _metadata(event):
    return {entry.pop("label"): next(iter(entry.values()), None) for entry in event.get("metadataEntries", ())}


class DagsterUi:
    def __init__(self, client: httpx.Client):
        self.address, self._client = str(client.base_url).rstrip("/"), client

    def ask(self, query, **variables):
        """Return the one field that was asked for."""
        response = self._client.post("/graphql", json={"query": query, "variables": variables})
        assert response.is_success, response.text
        (answer,) = response.json()["data"].values()
        return answer

    def until(self, condition, **patience):
        return wait_for(condition, every=0.5, **patience)

    def _of_assets(self, fields):
        return {
            _name(node["assetKey"]): node for node in self.ask(f"{{ assetNodes {{ assetKey {{ path }} {fields} }} }}")
        }

    def _of_asset(self, asset, fields):
        query = (
            f"query($key: AssetKeyInput!) {{ assetNodeOrError(assetKey: $key) {{ ... on AssetNode {{ {fields} }} }} }}"
        )
        return self.ask(query, key=key_of(asset))

    def unsynced(self):
        """Return the reasons of each asset that "Materialize unsynced" lists."""
        nodes = self._of_assets("staleStatus staleCauses { reason }").items()
        return {
            name: [cause["reason"] for cause in node["staleCauses"]]
            for name, node in nodes
            if node["staleStatus"] != "FRESH"
        }

    def partition_status(self, asset, partition):
        return self._of_asset(asset, f'staleStatus(partition: "{partition}")')["staleStatus"]

    def partitions_not_green(self):
        """Return how many of each asset's are missing, failed or under way, and how many of those are failed."""
        nodes = self._of_assets("partitionStats { numPartitions numMaterialized numFailed }")
        counts = {name: node["partitionStats"] for name, node in nodes.items()}
        return {
            name: (lacking, own["numFailed"])
            for name, own in counts.items()
            if (lacking := own["numPartitions"] - own["numMaterialized"])
        }

    def checks_not_green(self, *, but="usable_slides"):
        """The tests' cohorts hold unusable slides on purpose."""
        nodes = self._of_assets(
            f"""assetChecksOrError {{ ... on AssetChecks {{ checks {{ name
            partitionStatuses {{ ... on AssetCheckDefaultPartitionStatuses {{ succeededPartitions }} }}
            executionForLatestMaterialization {{ status evaluation {{ description {_ENTRIES} }} }} }} }} }}"""
        )
        found = {}
        for asset, node in nodes.items():
            for check in node["assetChecksOrError"]["checks"]:
                last, partitions = check["executionForLatestMaterialization"] or {}, check["partitionStatuses"]
                if last.get("status") != "SUCCEEDED" or (partitions and not partitions["succeededPartitions"]):
                    said = last.get("evaluation") or {}
                    found[asset, check["name"]] = Check(last.get("status"), said.get("description"), _metadata(said))
        return {key: check for key, check in found.items() if key[1] != but}

    def shown(self, asset, partition):
        """Return the run that last materialised it, and its metadata."""
        fields = f'assetMaterializations(partitions: ["{partition}"], limit: 1) {{ runId {_ENTRIES} }}'
        (event,) = self._of_asset(asset, fields)["assetMaterializations"]
        return event["runId"], _metadata(event)

    def last_ticks(self):
        sensors = self.ask(
            """query($in: RepositorySelector!) { sensorsOrError(repositorySelector: $in) { ... on Sensors { results {
            name sensorState { ticks(limit: 1, statuses: [SKIPPED, FAILURE]) {
            status skipReason error { message stack causes { message } } } } } } } }""",
            **{"in": _LOCATION},
        )["results"]
        return {sensor["name"]: tick for sensor in sensors for tick in sensor["sensorState"]["ticks"]}

    def switch_sensor(self, name, *, on):
        sensor = _LOCATION | {"sensorName": name}
        if on:
            return self.ask(
                "mutation($of: SensorSelector!) { resetSensor(sensorSelector: $of) { __typename } }", of=sensor
            )
        query = """query($of: SensorSelector!) {
          sensorOrError(sensorSelector: $of) { ... on Sensor { sensorState { id } } } }"""
        state = self.ask(query, of=sensor)["sensorState"]["id"]
        return self.ask("mutation($id: String!) { stopSensor(id: $id) { __typename } }", id=state)

    def runs(self):
        """The newest comes first."""
        return [
            Run(
                run["id"],
                run["status"],
                run["jobName"],
                set(map(_name, run["assetSelection"] or ())),
                {tag["key"]: tag["value"] for tag in run["tags"]},
            )
            for run in self.ask(_RUNS)["results"]
        ]

    def materialise(self, asset, partition):
        tags = [{"key": "dagster/partition", "value": partition}]
        return self._launch(
            {"jobName": "__ASSET_JOB", "assetSelection": [key_of(asset)]}, executionMetadata={"tags": tags}
        )

    def update_study(self, **config):
        return self._launch(
            {"jobName": "update_study"}, runConfigData={"ops": {"make_what_is_stale": {"config": config}}}
        )

    def _launch(self, selector, **parameters):
        answer = self.ask(_LAUNCH, run={"selector": _LOCATION | selector, **parameters})
        assert "run" in answer, answer
        return answer["run"]["id"]

    def end_of(self, run_id):
        ends = {"SUCCESS", "FAILURE", "CANCELED"}
        return self.until(
            lambda: next((run.status for run in self.runs() if run.id == run_id and run.status in ends), None)
        )

    def backfill_all(self):
        assets = list(map(key_of, self._of_assets("")))
        query = """mutation($of: LaunchBackfillParams!) {
          launchPartitionBackfill(backfillParams: $of) { ... on LaunchBackfillSuccess { backfillId } } }"""
        return self.ask(query, of={"assetSelection": assets, "allPartitions": True})["backfillId"]

    def backfills(self):
        """Return each one's status by its id, the newest first."""
        listed = self.ask("{ partitionBackfillsOrError { ... on PartitionBackfills { results { id status } } } }")
        return {backfill["id"]: backfill["status"] for backfill in listed["results"]}

    def end_of_backfill(self, backfill_id, **patience):
        self.until(lambda: self.backfills()[backfill_id] != "REQUESTED", **patience)
        return self.backfills()[backfill_id]
