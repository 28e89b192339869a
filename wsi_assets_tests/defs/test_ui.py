from wsi_assets_tests.support.processes import serving, wait_for


def test_a_backfill_from_the_browser_reaches_sql_and_leaves_run_nothing_to_do(bag_study, page):
    bag_study.replace("max_epochs = 4", "max_epochs = 3")
    with serving(bag_study) as address:
        page.goto(f'{address}/asset-groups/key:"experiment_inputs"%2B')
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_role("button", name="All", exact=True).click()
        page.get_by_role("button", name="Launch backfill").click()
        page.get_by_text("Created backfill").wait_for()
        page.goto("about:blank")  # The graph's polling would take the cores from the runs.
        wait_for(lambda: len(bag_study.stored("report")) == len(bag_study.stored("deployed_model")) == 2, seconds=400)
        assert bag_study.value("SELECT max(epoch) FROM training_curves") == 2
        assert bag_study.value("SELECT count(auc) FROM fold_metrics WHERE part = 'test'") == 2
        assert "DEBUG" not in (bag_study.folder.parent / "command.log").read_text()
        assert "Nothing to do" in bag_study("run").err
        page.goto(f"{address}/assets/experiment_inputs?view=checks")
        page.get_by_text("no_patient_overlap").first.wait_for()
        page.get_by_text("Passed").first.wait_for()
        assert page.get_by_text("Skipped").count() == 0
        page.goto(f"{address}/assets/metrics?view=partitions&partition=exp")
        page.get_by_text("[Show Markdown]").click()
        assert page.locator("img[alt=plot]").evaluate("image => image.decode().then(() => image.naturalWidth)") > 300
