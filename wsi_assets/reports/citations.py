"""The sources that a paper may cite, as its list of references prints them."""

import re

SOURCES = {
    "clam": "Lu MY, Williamson DFK, Chen TY, et al. Data-efficient and weakly supervised computational pathology on "
    "whole-slide images. Nature Biomedical Engineering 2021;5:555-570.",
    "abmil": "Ilse M, Tomczak JM, Welling M. Attention-based deep multiple instance learning. ICML 2018.",
    "transmil": "Shao Z, Bian H, Chen Y, et al. TransMIL: Transformer based correlated multiple instance learning for "
    "whole slide image classification. NeurIPS 2021.",
    "transformer": "Wagner SJ, Reisenbüchler D, West NP, et al. Transformer-based biomarker prediction from colorectal "
    "cancer histology: A large-scale multicentric study. Cancer Cell 2023;41:1650-1661.",
    "dsmil": "Li B, Li Y, Eliceiri KW. Dual-stream multiple instance learning network for whole slide image "
    "classification with self-supervised contrastive learning. CVPR 2021.",
    "nagcn": "Guan Y, Zhang J, Tian K, et al. Node-aligned graph convolutional network for whole-slide image "
    "representation and classification. CVPR 2022.",
    "hidisc": "Jiang C, Hou X, Kondepudi A, et al. Hierarchical discriminative learning improves visual "
    "representations of biomedical microscopy. CVPR 2023.",
    "macenko": "Macenko M, Niethammer M, Marron JS, et al. A method for normalizing histology slides for quantitative "
    "analysis. ISBI 2009.",
    "reinhard": "Reinhard E, Ashikhmin M, Gooch B, Shirley P. Color transfer between images. IEEE Computer Graphics "
    "and Applications 2001;21:34-41.",
    "adam": "Kingma DP, Ba J. Adam: A method for stochastic optimization. ICLR 2015.",
    "adamw": "Loshchilov I, Hutter F. Decoupled weight decay regularization. ICLR 2019.",
    "cox": "Cox DR. Regression models and life-tables. Journal of the Royal Statistical Society, Series B "
    "1972;34:187-220.",
    "efron": "Efron B. The efficiency of Cox's likelihood function for censored data. Journal of the American "
    "Statistical Association 1977;72:557-565.",
    "kaplan_meier": "Kaplan EL, Meier P. Nonparametric estimation from incomplete observations. Journal of the "
    "American Statistical Association 1958;53:457-481.",
    "c_index": "Harrell FE, Califf RM, Pryor DB, et al. Evaluating the yield of medical tests. JAMA "
    "1982;247:2543-2546.",
    "uno_c_index": "Uno H, Cai T, Pencina MJ, et al. On the C-statistics for evaluating overall adequacy of risk "
    "prediction procedures with censored survival data. Statistics in Medicine 2011;30:1105-1117.",
    "breslow": "Breslow N. Covariance analysis of censored survival data. Biometrics 1974;30:89-99.",
    "proportional": "Grambsch PM, Therneau TM. Proportional hazards tests and diagnostics based on weighted residuals. "
    "Biometrika 1994;81:515-526.",
    "follow_up": "Schemper M, Smith TL. A note on quantifying follow-up in studies of failure time. Controlled "
    "Clinical Trials 1996;17:343-346.",
    "auc_at": "Uno H, Cai T, Tian L, Wei LJ. Evaluating prediction rules for t-year survivors with censored regression "
    "models. Journal of the American Statistical Association 2007;102:527-537.",
    "brier_at": "Graf E, Schmoor C, Sauerbrei W, Schumacher M. Assessment and comparison of prognostic classification "
    "schemes for survival data. Statistics in Medicine 1999;18:2529-2545.",
    "decision": "Vickers AJ, Cronin AM, Elkin EB, Gonen M. Extensions to decision curve analysis, a novel method for "
    "evaluating diagnostic tests, prediction models and molecular markers. BMC Medical Informatics and Decision Making "
    "2008;8:53.",
    "delong": "DeLong ER, DeLong DM, Clarke-Pearson DL. Comparing the areas under two or more correlated receiver "
    "operating characteristic curves: a nonparametric approach. Biometrics 1988;44:837-845.",
    "obuchowski": "Obuchowski NA. Nonparametric analysis of clustered ROC curve data. Biometrics 1997;53:567-578.",
    "wilson": "Wilson EB. Probable inference, the law of succession, and statistical inference. Journal of the "
    "American Statistical Association 1927;22:209-212.",
    "holm": "Holm S. A simple sequentially rejective multiple test procedure. Scandinavian Journal of Statistics "
    "1979;6:65-70.",
    "fdr": "Benjamini Y, Hochberg Y. Controlling the false discovery rate: a practical and powerful approach to "
    "multiple testing. Journal of the Royal Statistical Society, Series B 1995;57:289-300.",
    "torch": "Paszke A, Gross S, Massa F, et al. PyTorch: An imperative style, high-performance deep learning library. "
    "NeurIPS 2019.",
    "scikit-learn": "Pedregosa F, Varoquaux G, Gramfort A, et al. Scikit-learn: Machine learning in Python. Journal of "
    "Machine Learning Research 2011;12:2825-2830.",
    "statsmodels": "Seabold S, Perktold J. Statsmodels: Econometric and statistical modeling with Python. Python in "
    "Science Conference 2010.",
    "remark": "McShane LM, Altman DG, Sauerbrei W, et al. Reporting recommendations for tumor marker prognostic "
    "studies (REMARK). Journal of the National Cancer Institute 2005;97:1180-1184.",
    "tripod": "Collins GS, Moons KGM, Dhiman P, et al. TRIPOD+AI statement: updated guidance for reporting clinical "
    "prediction models that use regression or machine learning methods. BMJ 2024;385:e078378.",
}
_FIELDS = re.compile(
    r"(?P<author>.+?)\. (?P<title>.+)\. (?P<venue>.+) (?P<year>\d{4})(;(?P<volume>\d+):(?P<pages>.+))?\."
)


def cite(name: str) -> str:
    """Return what follows the words that need a source: nothing, where there is none of that name."""
    if name not in SOURCES:
        return ""
    fields = _fields(SOURCES[name])
    surnames = [author.split()[0] for author in fields["author"].split(", ")]
    who = f"{surnames[0]} et al." if len(surnames) > 2 else " and ".join(surnames)
    return f" ({who}, {fields['year']})"


def cited_in(text: str) -> list[str]:
    return sorted(source for name, source in SOURCES.items() if cite(name) in text)


def bibtex(source: str) -> str:
    fields = _fields(source)
    authors = [author.split() for author in fields["author"].removesuffix(", et al").split(", ")]
    names = [f"{surname}, {'. '.join(initials)}." for surname, initials in authors]
    fields["author"] = " and ".join([*names, "others"] if fields["author"].endswith("et al") else names)
    fields["title"] = f"{{{fields['title']}}}"  # The braces keep its capitals.
    fields["pages"] = fields["pages"].replace("-", "--")
    kind, venue = ("article", "journal") if fields["volume"] else ("inproceedings", "booktitle")
    fields[venue] = fields.pop("venue")
    lines = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items() if value)
    return f"@{kind}{{{authors[0][0].lower()}{fields['year']},\n{lines}}}\n"


def _fields(source: str) -> dict[str, str]:
    found = _FIELDS.fullmatch(source)
    assert found, source
    return found.groupdict("")
